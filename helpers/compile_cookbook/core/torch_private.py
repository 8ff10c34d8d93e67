"""Uses of private torch APIs. The only other uses are in instrument/.

Dynamo is imported inside the functions, because most callers of this package never need it.
"""

import importlib
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _pytree

from . import patches

# The attribute under which each wrapper keeps the module that it wraps.
WRAPPED_UNDER = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
    "DeepSpeedEngine": "module",
}

_transfers: list[None] = []  # This has one entry for each point-to-point call.

_PRELOAD = (
    "torch._dynamo.backends.distributed",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.tensor.experimental",
    "torch.export._trace",
    "torch.fx.experimental.validator",
    "sympy.tensor.tensor",
)


def preload_compiler() -> None:
    """Import what a first compile would, without compiling anything."""
    for name in _PRELOAD:
        with suppress(ImportError):
            importlib.import_module(name)
    torch.compiler.list_backends()


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses import fake_tensor

    return fake_tensor.is_fake(tensor) or not all(type(size) is int for size in tensor.shape)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def compile_modes() -> list[str]:
    from torch._inductor import list_mode_options

    return list(list_mode_options())


def optimize_ddp_modes() -> tuple[str, ...]:
    from torch._dynamo.utils import _ddp_optimization_mode

    return tuple(_ddp_optimization_mode)


def current_optimize_ddp() -> bool | str:
    return importlib.import_module("torch._dynamo.config").optimize_ddp


def configure_compiler(*, optimize_ddp: bool | str | None, fallback_random: bool) -> None:
    config: Any = importlib.import_module("torch._dynamo.config")
    if optimize_ddp is not None:
        config.optimize_ddp = optimize_ddp
    if fallback_random:
        config = importlib.import_module("torch._inductor.config")
        config.fallback_random = True


parse_to = torch._C._nn._parse_to  # `Module.to` parses its arguments with this.


def enter_everywhere(mode: Callable[[], TorchFunctionMode], layer: patches.Layer) -> None:
    """Enter a new `mode()` in this thread, in every later thread, and in backward passes."""
    kind = type(mode().__enter__())

    def in_backward_passes(run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def backward(*args: Any, **kwargs: Any) -> Any:
            """torch takes a mode off the stack while it handles a call, such as backward."""
            in_force = any(type(one) is kind for one in _get_current_function_mode_stack())
            with nullcontext() if in_force else mode():
                return run_backward(*args, **kwargs)

        return untraced(backward)

    patches.wrap(torch.autograd, "_engine_run_backward", in_backward_passes, layer)

    @patches.around(threading.Thread, "_bootstrap_inner", layer)
    def start(bootstrap: Callable[..., None], thread: threading.Thread) -> None:
        with mode():
            bootstrap(thread)


def return_floats_past(mode: type[TorchFunctionMode], layer: patches.Layer) -> None:
    """Let a graph return a Python float, such as that of `.item()`, while `mode` is in force.

    Dynamo wraps the float in a tensor once it has finished tracing. It cannot trace a mode at that
    point, and returns None. If the script has a mode of its own, it must still meet that failure.
    """
    from torch._dynamo.variables import SymNodeVariable

    @patches.around(SymNodeVariable, "as_tensor", layer)
    def as_tensor(wrap: Callable[..., Any], number: Any, translator: Any, dtype: Any) -> Any:
        state = translator.symbolic_torch_function_state
        was_enabled = state.torch_function_mode_enabled
        if all(type(one.value) is mode for one in state.mode_stack):
            state.torch_function_mode_enabled = False
        try:
            return wrap(number, translator, dtype)
        finally:
            state.torch_function_mode_enabled = was_enabled


def trace_as_python(names: list[str]) -> None:
    """Make Dynamo trace into the named torch functions, which we have replaced with our own."""
    from torch._dynamo import trace_rules
    from torch._dynamo.variables import UserDefinedClassVariable

    rules: Any
    for rules in trace_rules.torch_name_rule_map:
        for name in names:
            rules.pop(name, None)
    trace_rules.clear_lru_cache()
    # This call caches its result while CUDA's classes are still the real ones.
    UserDefinedClassVariable._in_graph_classes()


def edit_traced_nodes(edit: Callable[[str, Any, Any, Any], tuple[Any, Any, Any]]) -> None:
    """Let `edit` rewrite each node that Dynamo traces.

    It receives the node's kind, target, args and kwargs, and returns the last three.
    """
    tracer: Any = importlib.import_module("torch._dynamo.output_graph").SubgraphTracer

    @patches.around(tracer, "create_proxy", patches.Layer.ENVIRONMENT)
    def create_proxy(
        create: Any,
        self: Any,
        kind: str,
        target: Any,
        args: Any,
        kwargs: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        return create(self, kind, *edit(kind, target, args, kwargs), *rest, **more)


def configure(module: str, name: str, value: object) -> None:
    setattr(importlib.import_module(module), name, value)


def backward_follows_autocast() -> bool:
    """Return whether a compiled backward pass runs under the autocast of its forward pass.

    That is torch's default, and it differs from eager when `backward()` is called outside autocast:
    https://github.com/pytorch/pytorch/issues/179804. This function can go once no supported torch
    has that behaviour.
    """
    config = importlib.import_module("torch._functorch.config")
    return config.backward_pass_autocast == "same_as_forward"


def allow_global_hooks() -> None:
    """Silence the warning that a compiled module gives about global module hooks.

    The check installs such hooks, and a script may have turned warnings into errors.
    """
    patches.replace(
        nn.modules.module, "_has_any_global_hook", lambda: False, patches.Layer.OBSERVER
    )


def module_hooks(module: nn.Module) -> dict[int, Any]:
    """Return a module's hooks by the ids of their handles. A later hook has a higher id."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooks = (item for kind in kinds for item in vars(module).get(kind, {}).items())
    return {k: h.hook if isinstance(h, nn.modules.module._WrappedHook) else h for k, h in hooks}


def is_being_traced() -> bool:
    """Return whether the values of tensors cannot be read at the moment.

    That is so under TorchScript tracing, fake tensors (as in export), torch.func and CUDA graph
    capture.
    """
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    transformed = torch._C._are_functorch_transforms_active()
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return fake or transformed or capturing or torch.jit.is_tracing()


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def compiled_methods(module: nn.Module) -> list[str]:
    """Name the methods that were replaced by compiled ones on this instance, as Lightning does."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, FunctionType) and hasattr(value, "_torchdynamo_orig_callable")
        if not name.startswith("_")
    ]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def tensor_attributes(module: nn.Module) -> list[str]:
    """Name the module's parameters, and any plain tensors that a wrapper put in their place."""
    plain = (name for name, value in vars(module).items() if isinstance(value, Tensor))
    return [*vars(module)["_parameters"], *plain]


def is_constructed(module: nn.Module) -> bool:
    """Return whether `nn.Module.__init__` has run on `module`."""
    return {"_parameters", "_modules"} <= vars(module).keys()


def is_compilers_own(module: nn.Module) -> bool:
    """Return whether the module is internal to the compiler. The torch.compile wrapper is not."""
    kind = type(module)
    inside = kind.__module__.startswith(("torch._dynamo", "torch._functorch", "torch._inductor"))
    return inside and kind.__name__ not in WRAPPED_UNDER


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from compiling `function` itself. What it calls can still be compiled."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def activation_memory_budget() -> float:
    return importlib.import_module("torch._functorch.config").activation_memory_budget


def collectives_so_far() -> int:
    """Count the collectives, sends and receives that have run in all of this process's groups."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    real = (group for group, (backend, _) in groups.items() if backend != "fake")
    return len(_transfers) + sum(group._get_sequence_number_for_group() for group in real)


def count_sends_and_receives() -> None:
    """Make `collectives_so_far` include them. NCCL's own count leaves them out."""

    def counting(transfer: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            _transfers.append(None)
            return transfer(*args, **kwargs)

        return untraced(counted)

    for name in ("send", "recv"):
        patches.wrap(torch.distributed.ProcessGroup, name, counting, patches.Layer.OBSERVER)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_compiled_autograd() -> bool:
    return importlib.import_module("torch._dynamo.compiled_autograd").in_compiled_autograd_region


def held_tensor(module: nn.Module, name: str) -> object:
    """Return the current `module.name`, without triggering a wrapper's `__getattr__`."""
    return module.__dict__.get(name, module._parameters.get(name))


def reducer_buckets(ddp: Any) -> list[list[Tensor]]:
    """Return the parameters in each of DDP's buckets. The Python reducer has no buckets."""
    if ddp._use_python_reducer:
        return []
    return [list(bucket.parameters()) for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
