"""Reading what Dynamo compiles, breaks on and recompiles, through its private APIs."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from traceback import FrameSummary
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..core.torch_private import tensors_in


@dataclass(frozen=True, eq=False)
class CompiledGraph:
    backend: str
    model_inputs: list[list[int]]  # For each output, the inputs that reach it in a forward pass.
    has_backward: bool  # It computes gradients itself, as with torch.autograd.grad.
    low_precision: str  # The type of a value in it with 16 bits or fewer, if there is one.
    leaves_autocast: bool  # It has a region with autocast turned off.
    # DDPOptimizer's buckets in forward order, as (bytes, parameters). Empty if it did not run.
    buckets: list[tuple[int, list[Tensor]]]


def on_backward(output: object, action: Callable[[], None]) -> bool:
    """Call `action` when a gradient reaches `output`. False if none can."""
    tensors = [output, output._base] if isinstance(output, Tensor) else []
    edges = [(t.grad_fn, t.output_nr) for t in tensors if t is not None and t.grad_fn]
    for node, position in edges:

        def hook(gradients: Any, position: int = position) -> None:
            # Compiled autograd traces this hook, and must find nothing to do in it.
            if not torch.compiler.is_compiling() and gradients[position] is not None:
                action()

        node.register_prehook(hook)
    return bool(edges)


def _values(node: fx.Node) -> list[Tensor]:
    return tensors_in(node.meta.get("example_value"))


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(pending := list(nodes))
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def _model_inputs(graph: fx.Graph, inputs: list[Any]) -> list[list[int]]:
    """An input must pass through a layer or meet a batch, which one in a penalty does not."""
    placeholders = graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, inputs, strict=False)
    from_weights = {node for node, value in pairs if isinstance(value, nn.Parameter)}
    forward = []
    for node in (node for node in graph.nodes if node.op.startswith("call")):
        sources = [source for source in node.all_input_nodes if _values(source)]
        shapes = {str(_values(source)[0].shape) for source in sources}
        data = [source for source in sources if source not in from_weights]
        # An input of a weight's own shape, beside it, is such as the weight's starting value.
        anchors = len(shapes) == 1 and all(source.op == "placeholder" for source in data)
        layers = "linear|conv|embedding|matmul|mm|einsum" if data else "linear|conv|embedding"
        if re.match(layers, getattr(node.target, "__name__", str(node.target))):
            forward.append(node)
        elif len(data) < len(sources) and (anchors or not data):
            from_weights.add(node)
        elif any(value.dim() for source in data for value in _values(source)):
            forward.append(node)
    used = _ancestors(forward)
    in_place = [node for node in graph.nodes if not node.users and node.op.startswith("call")]
    outputs: Any = graph.output_node().args[0]
    reaching = (used & _ancestors([*in_place, *[o] * isinstance(o, fx.Node)]) for o in outputs)
    return [[i for i, node in enumerate(placeholders) if node in found] for found in reaching]


def _describe(gm: Any, inputs: list[Any], backend: str) -> CompiledGraph:
    nodes = [node for part in gm.modules() if hasattr(part, "graph") for node in part.graph.nodes]
    types = (v.dtype for node in nodes for v in _values(node) if v.is_floating_point())
    low = next((str(t).removeprefix("torch.") for t in types if t.itemsize < 4), "")
    entered = (node for node in nodes if node.target is torch.amp.autocast_mode._enter_autocast)
    differentiators = torch.autograd.grad, torch._C._functorch._grad_increment_nesting
    return CompiledGraph(
        backend=backend,
        model_inputs=_model_inputs(gm.graph, inputs),
        has_backward=any(node.target in differentiators for node in nodes),
        low_precision={"bfloat16": "bf16", "float16": "fp16"}.get(low, low),
        leaves_autocast=any(node.args[2:3] == (False,) for node in entered),
        buckets=[],
    )


def _backend_name(compiler: Any) -> str:
    if inner := getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None):
        compiler = inner  # From under DDPOptimizer.
    names = (getattr(compiler, key, None) for key in ("_compiler_name", "__name__"))
    return str(next(filter(None, names), "custom"))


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
        graph = _describe(gm, inputs, backend)  # Before the backend rewrites it.
        compiled = call_backend(self, gm, inputs)
        buckets = [
            (bucket.size, [real[name] for name in bucket.params if name in real])
            for bucket in (splits.pop() if splits else [])
        ]
        return wrap(replace(graph, buckets=buckets), compiled)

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
