"""This module reads Dynamo's graphs, graph breaks and recompiles through its private APIs."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from traceback import FrameSummary
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import patches
from ...core.errors import ObserverError
from .fx_graph import CompiledGraph, describe

_OBSERVER = patches.Layer.OBSERVER
# For each module of torch that counts its cache hits, this has the counter's group and name.
_CACHE_COUNTERS = {
    "torch._functorch._aot_autograd.autograd_cache": ("aot_autograd", "autograd_cache_hit"),
    "torch._inductor.codecache": ("inductor", "fxgraph_cache_hit"),
}


def on_backward(output: object, action: Callable[[], None]) -> bool:
    """Call `action` when a gradient reaches `output`. Return False if no gradient can."""
    tensors = [output, output._base] if isinstance(output, Tensor) else []
    edges = [(t.grad_fn, t.output_nr) for t in tensors if t is not None and t.grad_fn]
    for node, position in edges:

        def hook(gradients: Any, position: int = position) -> None:
            # Compiled autograd traces this hook, and must find nothing to do in it.
            if not torch.compiler.is_compiling() and gradients[position] is not None:
                action()

        node.register_prehook(hook)
    return bool(edges)


def _backend_name(compiler: Any) -> str:
    if inner := getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None):
        compiler = inner  # DDPOptimizer wraps the real backend.
    names = (getattr(compiler, key, None) for key in ("_compiler_name", "__name__"))
    return str(next(filter(None, names), "custom"))


def intercept_compiles(
    before: Callable[[CompiledGraph], None],
    wrap: Callable[[CompiledGraph, Callable[..., Any]], Callable[..., Any]],
) -> None:
    """Pass each graph that a backend returns through `wrap`, for the rest of this process.

    `before` receives the graph when its compilation starts. The patch runs after Dynamo has traced
    the graph and outside the backend, so neither of them can see it.
    """
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._dynamo.output_graph import OutputGraph

    splits: list[Any] = []

    @patches.around(DDPOptimizer, "compile_fn", _OBSERVER)
    def watched_split(split: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = split(self, *args, **kwargs)
        splits.append(self.buckets)
        return compiled

    @patches.around(OutputGraph, "call_user_compiler", _OBSERVER)
    def watched_backend(call_backend: Any, self: Any, gm: Any, inputs: list[Any]) -> Any:
        nodes = gm.graph.find_nodes(op="placeholder")
        real = {str(node.target): value for node, value in zip(nodes, inputs, strict=False)}
        splits.clear()
        before(graph := describe(gm, inputs, _backend_name(self.compiler_fn), self.root_tx.f_code))
        compiled = call_backend(self, gm, inputs)
        buckets = [
            (bucket.size, [real[name] for name in bucket.params if name in real])
            for bucket in (splits.pop() if splits else [])
        ]
        return wrap(replace(graph, buckets=buckets), compiled)


def on_recompile_limit(report: Callable[[CodeType, str, str], None]) -> None:
    """Call `report` when a function exceeds a recompile limit.

    It receives the function's code, the limit's name and value, and the guard that failed last.
    """
    from torch._dynamo import config, convert_frame

    @patches.around(convert_frame, "exceeds_recompile_limit", _OBSERVER)
    def watched(exceeds: Any, *args: Any, **kwargs: Any) -> tuple[bool, str]:
        exceeded, limit = exceeds(*args, **kwargs)
        if exceeded:  # Dynamo also logs this, but a script may have turned the log off.
            caller = patches.caller().f_locals
            guard = str(caller.get("recompile_reason") or "")
            report(caller["code"], f"{limit}={getattr(config, limit)}", guard)
        return exceeded, limit


def before_compiled_call(action: Callable[[], None]) -> None:
    """Call `action` each time that the script enters compiled code, whatever the stance."""
    from torch._dynamo import eval_frame

    @patches.around(eval_frame, "_callback_from_stance", _OBSERVER)
    def watched(choose: Any, callback: Any) -> Any:
        if callback:
            action()
        return choose(callback)


def force_eager() -> None:
    """Call `set_stance("force_eager")`, and stop later calls of `set_stance` from undoing it."""
    from torch._dynamo import decorators, eval_frame

    torch.compiler.set_stance("force_eager")
    patches.replace(decorators, "_set_stance", lambda _: eval_frame._stance, patches.Layer.CHANGE)


def keep_all_compilation_metrics() -> None:
    """Make Dynamo keep the metrics of every compilation, since recompiles are read from them.

    By default it keeps only the last 64.
    """
    from torch._dynamo.utils import set_compilation_metrics_limit

    set_compilation_metrics_limit(sys.maxsize)


def cache_hits() -> int:
    from torch._dynamo.utils import counters

    _require_cache_counters()
    return sum(counters[group][name] for group, name in _CACHE_COUNTERS.values())


@cache
def _require_cache_counters() -> None:
    """Raise if torch has renamed a counter. Its value would be 0, and hide a stale cache entry."""
    for module, (_, name) in _CACHE_COUNTERS.items():
        if name not in inspect.getsource(importlib.import_module(module)):
            raise ObserverError(f"torch {torch.__version__} has no counter called {name}")


def graph_breaks() -> Iterator[tuple[str, list[FrameSummary], str | None]]:
    """Yield each graph break's message, its stack, and the function that it left eager, if any.

    Some breaks, such as one inside a loop, make Dynamo skip the whole function. Dynamo's counter of
    graph breaks leaves those out, so they are read from its compilation metrics.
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


class Recompilation(NamedTuple):
    function: str
    defined_at: str  # The file and the first line of the function.
    reason: str
    seconds: float


def recompilations() -> list[Recompilation]:
    from torch._dynamo.utils import get_compilation_metrics

    return [
        Recompilation(
            metrics.co_name,
            f"{metrics.co_filename}:{metrics.co_firstlineno}",
            metrics.recompile_reason,
            (metrics.duration_us or 0) / 1e6,
        )
        for metrics in get_compilation_metrics()
        if metrics.co_name and metrics.recompile_reason
    ]
