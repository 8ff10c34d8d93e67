"""Every use of a private torch API, so that a new torch release breaks one file at most.

Imports are local: most callers of this package never need Dynamo.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from traceback import FrameSummary
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

# The attribute under which each wrapper keeps the module that it wraps.
WRAPPED_UNDER = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
    "DeepSpeedEngine": "module",
}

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


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def compiled_methods(module: nn.Module) -> list[str]:
    """Methods that were replaced by compiled ones on this instance, as Lightning's Trainer does."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, FunctionType) and hasattr(value, "_torchdynamo_orig_callable")
        if not name.startswith("_")
    ]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def parameter_names(module: nn.Module) -> list[str]:
    return list(vars(module)["_parameters"])


def is_constructed(module: nn.Module) -> bool:
    return {"_parameters", "_modules"} <= vars(module).keys()


def is_compilers_own(module: nn.Module) -> bool:
    kind = type(module)
    inside = kind.__module__.startswith(("torch._dynamo", "torch._functorch", "torch._inductor"))
    return inside and kind.__name__ not in WRAPPED_UNDER


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from starting in `function`, but not in what it calls."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def backward_nodes(outputs: Any) -> list[Any]:
    """Where a backward pass enters what made `outputs`. None while compiled autograd is on."""
    if importlib.import_module("torch._dynamo.config").compiled_autograd:
        return []
    tensors = [leaf for leaf in _pytree.tree_leaves(outputs) if isinstance(leaf, Tensor)]
    tensors += [tensor._base for tensor in tensors if tensor._base is not None]
    return [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]


def activation_memory_budget() -> float:
    return importlib.import_module("torch._functorch.config").activation_memory_budget


def collectives_so_far() -> int:
    """In all of this process's groups."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


def unsharded_sizes(fsdp: Any) -> dict[int, int]:
    """The whole size of each parameter that an FSDP1 wrapper manages, by the parameter's id."""
    if (flat := fsdp._flat_param) is None:
        return {}
    originals = zip(map(id, flat._params or ()), flat._numels, strict=False)
    return {id(flat): sum(flat._numels), **dict(originals)}


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def held_tensor(module: nn.Module, name: str) -> object:
    """What `module.name` is right now, without waking a wrapper's `__getattr__`."""
    return module.__dict__.get(name, module._parameters.get(name))


def as_sharded(tensor: Tensor, parameter: Tensor) -> Tensor:
    """`tensor` as a DTensor, if DDP made `parameter` from one by keeping only the local shard."""
    if (spec := getattr(parameter, "_st_info", None)) is None:
        return tensor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        tensor.detach(), spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride
    )


def has_flat_parameters(model: nn.Module) -> bool:
    """Whether FSDP1 has replaced the parameters, as it does without `use_orig_params`."""
    return any(getattr(parameter, "_is_flat_param", False) for parameter in model.parameters())


def reducer_buckets(ddp: Any) -> list[list[Tensor]]:
    """The parameters of each all-reduce of the last step. The Python reducer has no buckets."""
    if ddp._use_python_reducer:
        return []
    return [list(bucket.parameters()) for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


@dataclass(frozen=True)
class CompiledGraph:
    function: str
    pieces: int
    # DDPOptimizer's buckets in forward order, as (bytes, parameters). Empty if it did not run.
    buckets: list[tuple[int, list[Tensor]]]
    backend: str
    low_precision: str  # The type of a value in it with 16 bits or fewer, if there is one.
    leaves_autocast: bool  # It has a region with autocast turned off.


def _backend_name(compiler: Any) -> str:
    if inner := getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None):
        compiler = inner  # From under DDPOptimizer.
    names = (getattr(compiler, key, None) for key in ("_compiler_name", "__name__"))
    return str(next(filter(None, names), "custom"))


def _precision(gm: Any) -> tuple[str, bool]:
    nodes = [node for part in gm.modules() if hasattr(part, "graph") for node in part.graph.nodes]
    values = (node.meta.get("example_value") for node in nodes)
    types = (v.dtype for v in values if isinstance(v, Tensor) and v.is_floating_point())
    low = next((str(t).removeprefix("torch.") for t in types if t.itemsize < 4), "")
    low = {"bfloat16": "bf16", "float16": "fp16"}.get(low, low)
    entered = (node for node in nodes if node.target is torch.amp.autocast_mode._enter_autocast)
    return low, any(node.args[2:3] == (False,) for node in entered)


def intercept_compiles(
    before: Callable[[str], None],
    wrap: Callable[[CompiledGraph, Callable[..., Any]], Callable[..., Any]],
) -> None:
    """Pass each graph that a backend returns through `wrap`, for the rest of this process.

    `before` gets the backend's name as each compilation starts.
    This sits below Dynamo's tracing and above the backend, so neither sees anything new.
    """
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._dynamo.output_graph import OutputGraph

    split, call_backend = DDPOptimizer.compile_fn, OutputGraph.call_user_compiler
    splits: list[Any] = []

    @functools.wraps(split)
    def watched_split(self: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = split(self, *args, **kwargs)
        splits.append(self.buckets)
        return compiled

    @functools.wraps(call_backend)
    def watched_backend(self: Any, gm: Any, inputs: list[Any]) -> Any:
        before(backend := _backend_name(self.compiler_fn))
        nodes = gm.graph.find_nodes(op="placeholder")
        real = {str(node.target): value for node, value in zip(nodes, inputs, strict=False)}
        splits.clear()
        traits = backend, *_precision(gm)
        compiled = call_backend(self, gm, inputs)
        buckets = [
            (bucket.size, [real[name] for name in bucket.params if name in real])
            for bucket in (splits.pop() if splits else [])
        ]
        graph = CompiledGraph(self.root_tx.f_code.co_name, max(1, len(buckets)), buckets, *traits)
        return wrap(graph, compiled)

    DDPOptimizer.compile_fn = watched_split  # type: ignore[method-assign]
    OutputGraph.call_user_compiler = watched_backend  # type: ignore[assignment]


def graph_breaks() -> Iterator[tuple[str, list[FrameSummary], str | None]]:
    """Each break's message and stack and, if Dynamo gave a whole function up over it, which one.

    Dynamo's count of breaks leaves the second kind out, and a break in a loop is of that kind.
    """
    from torch._dynamo.utils import counters, get_compilation_metrics, graph_break_reasons

    for message in counters["graph_break"]:
        stacks = [found.user_stack for found in graph_break_reasons if found.reason == message]
        for stack in stacks or [[]]:
            yield message, stack, None
    for failed in get_compilation_metrics():
        if failed.fail_type and failed.co_name:
            file, line = failed.fail_user_frame_filename, failed.fail_user_frame_lineno
            place = [FrameSummary(file, line, "", lookup_line=False)] if file else []
            yield failed.fail_reason or failed.fail_type, place, failed.co_name


def recompile_reasons() -> list[tuple[str, str]]:
    """(function, failed guard) for each recompile so far."""
    from torch._dynamo.utils import get_compilation_metrics

    return [
        (metrics.co_name, metrics.recompile_reason)
        for metrics in get_compilation_metrics()
        if metrics.co_name and metrics.recompile_reason
    ]
