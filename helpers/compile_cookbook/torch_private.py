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


def intercept_compiles(
    before: Callable[[], None],
    wrap: Callable[[CompiledGraph, Callable[..., Any]], Callable[..., Any]],
) -> None:
    """Pass each graph that a backend returns through `wrap`, for the rest of this process.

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
        before()
        nodes = gm.graph.find_nodes(op="placeholder")
        real = {str(node.target): value for node, value in zip(nodes, inputs, strict=False)}
        splits.clear()
        compiled = call_backend(self, gm, inputs)
        buckets = [
            (bucket.size, [real[name] for name in bucket.params if name in real])
            for bucket in (splits.pop() if splits else [])
        ]
        graph = CompiledGraph(self.root_tx.f_code.co_name, max(1, len(buckets)), buckets)
        return wrap(graph, compiled)

    DDPOptimizer.compile_fn = watched_split  # type: ignore[method-assign]
    OutputGraph.call_user_compiler = watched_backend  # type: ignore[assignment]


def graph_breaks() -> Iterator[tuple[str, FrameSummary | None, str | None]]:
    """Each break's message and place and, if Dynamo gave a whole function up over it, which one.

    Dynamo's count of breaks leaves the second kind out, and a break in a loop is of that kind.
    """
    from torch._dynamo.utils import counters, get_compilation_metrics, graph_break_reasons

    for message in counters["graph_break"]:
        stacks = [found.user_stack for found in graph_break_reasons if found.reason == message]
        for stack in stacks or [[]]:
            yield message, stack[-1] if stack else None, None
    for failed in get_compilation_metrics():
        if failed.fail_type and failed.co_name:
            file, line = failed.fail_user_frame_filename, failed.fail_user_frame_lineno
            place = FrameSummary(file, line, "", lookup_line=False) if file else None
            yield failed.fail_reason or failed.fail_type, place, failed.co_name


def recompile_reasons() -> list[tuple[str, str]]:
    """(function, failed guard) for each recompile so far."""
    from torch._dynamo.utils import get_compilation_metrics

    return [
        (metrics.co_name, metrics.recompile_reason)
        for metrics in get_compilation_metrics()
        if metrics.co_name and metrics.recompile_reason
    ]
