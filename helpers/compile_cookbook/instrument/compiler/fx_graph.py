"""This module describes a graph that Dynamo has traced, before a backend rewrites its nodes."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...core.torch_private import tensors_in

_RANDOM = re.compile(
    r"dropout|^rand|bernoulli|^normal_?$|normal_$|uniform|multinomial|poisson|exponential_|gumbel"
    r"|rrelu|cauchy|geometric_|_sample|standard_gamma|fractional_max"
)
# Autocast runs these operations in a lower precision.
_NARROWED = re.compile(r"linear|^conv|matmul|mm$|mv$|einsum|tensordot|attention")
_TORCHS_OWN = ("aten", "prims", "higher_order", "c10d", "_c10d", "_dtensor", "profiler")


@dataclass(frozen=True, eq=False)
class CompiledGraph:
    backend: str
    code: CodeType  # This is the code of the function that the graph was traced from.
    # For each output, this lists the inputs that reach it through a model's forward pass.
    model_inputs: list[list[int]]
    has_backward: bool  # The graph computes gradients itself, as with torch.autograd.grad.
    # This names a floating-point type of 16 bits or fewer that the graph uses, if there is one.
    low_precision: str
    # The graph is called under autocast, but has a float32 matmul that needs a gradient.
    float32_matmul: bool
    draws_random: bool
    is_discrete: bool  # It has an operation, such as argmax, whose result rounding can flip.
    smooth_outputs: list[bool]  # For each output, this says that it depends on no such operation.
    # This matters because a custom operator's Python code is not part of the cache key.
    has_custom_op: bool
    # These are DDPOptimizer's buckets in forward order, as (bytes, parameters). The list is empty
    # if DDPOptimizer did not run.
    buckets: list[tuple[int, list[Tensor]]]
    digest: str = ""  # A hash of the names of its operations.
    # If the graph ends at a graph break, this is the stack of that break.
    ends_at: tuple[FrameSummary, ...] = ()


def _values(node: fx.Node) -> list[Tensor]:
    return tensors_in(node.meta.get("example_value"))


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def _draws_random(node: fx.Node) -> bool:
    """Return whether the node uses random numbers. Dropout that is switched off does not."""
    name, rate = _name(node), node.kwargs.get("dropout_p", node.kwargs.get("p"))
    if "attention" in name:
        position = 10 if name.startswith("multi_head") else 4
        return bool(rate or any(node.args[position : position + 1])) and "flex" not in name
    if "dropout" in name:
        given = [*node.args[1:3], rate, node.kwargs.get("training")]
        return not any(isinstance(value, int | float) and not value for value in given)
    return bool(_RANDOM.search(name)) and name != "grid_sample"


def _is_discrete(node: fx.Node) -> bool:
    inputs = (value for source in node.all_input_nodes for value in _values(source))
    if node.op == "output" or not any(value.is_floating_point() for value in inputs):
        return False
    gives_integers = any(not (v.is_floating_point() or v.is_complex()) for v in _values(node))
    return gives_integers or bool(re.match("round|floor|ceil|trunc|sign", _name(node)))


def _smooth_outputs(graph: fx.Graph) -> list[bool]:
    affected: set[fx.Node] = set()
    for node in graph.nodes:
        # A subgraph, or a write to a tensor that other nodes read, would hide the dependence.
        if (
            node.op == "get_attr"
            or _is_discrete(node)
            or not affected.isdisjoint(node.all_input_nodes)
        ):
            affected |= {node, *([] if node.users or node.op == "output" else node.all_input_nodes)}
    outputs: Any = graph.output_node().args[0]
    return [output not in affected for output in outputs]


def _is_custom_op(node: fx.Node) -> bool:
    """Return whether the node runs code from outside torch."""
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return not node.target._qualified_op_name.startswith(_TORCHS_OWN)
    if isinstance(node.target, torch._ops.OpOverload):
        return not node.target.namespace.startswith(_TORCHS_OWN)
    # Such code may also be a function under allow_in_graph, or the dispatch of a tensor subclass.
    code: list[object] = [type(value) for value in _values(node)]
    if node.op == "call_function":
        code.append(node.target)
    packages = {str(getattr(one, "__module__", None)).partition(".")[0] for one in code}
    return bool(packages - {"torch", "_operator", "builtins", "math", "None"})


def _float32_matmul(node: fx.Node) -> bool:
    wide = (v for v in _values(node) if v.dtype == torch.float32 and v.requires_grad)
    autocast = any(torch.is_autocast_enabled(value.device.type) for value in wide)
    return autocast and bool(_NARROWED.search(_name(node)))


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(pending := list(nodes))
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def _model_inputs(graph: fx.Graph, inputs: list[Any]) -> list[list[int]]:
    """For each output, return the positions of the inputs that reach it through a forward pass.

    An input counts if it passes through a layer or is combined with a batch. A weight that appears
    only in a penalty term, such as L2 regularisation, does neither.
    """
    placeholders = graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, inputs, strict=False)
    from_weights = {node for node, value in pairs if isinstance(value, nn.Parameter)}
    forward = []
    for node in (node for node in graph.nodes if node.op.startswith("call")):
        sources = [source for source in node.all_input_nodes if _values(source)]
        shapes = {str(_values(source)[0].shape) for source in sources}
        data = [source for source in sources if source not in from_weights]
        # A graph input that has the same shape as the weight it is combined with is not a batch. It
        # may be the weight's starting value, for example.
        shaped_like_weight = len(shapes) == 1 and all(source.op == "placeholder" for source in data)
        layers = "linear|conv|embedding|matmul|mm|einsum" if data else "linear|conv|embedding"
        if re.match(layers, _name(node)):
            forward.append(node)
        elif len(data) < len(sources) and (shaped_like_weight or not data):
            from_weights.add(node)
        elif any(value.dim() for source in data for value in _values(source)):
            forward.append(node)
    used = _ancestors(forward)
    in_place = [node for node in graph.nodes if not node.users and node.op.startswith("call")]
    outputs: Any = graph.output_node().args[0]
    positions = []
    for output in outputs:
        ends = [*in_place, output] if isinstance(output, fx.Node) else in_place
        reaching = used & _ancestors(ends)
        positions.append([i for i, node in enumerate(placeholders) if node in reaching])
    return positions


def describe(gm: Any, inputs: list[Any], backend: str, code: CodeType) -> CompiledGraph:
    nodes = [node for part in gm.modules() if hasattr(part, "graph") for node in part.graph.nodes]
    types = (v.dtype for node in nodes for v in _values(node) if v.is_floating_point())
    low = next((str(t).removeprefix("torch.") for t in types if t.itemsize < 4), "")
    differentiators = torch.autograd.grad, torch._C._functorch._grad_increment_nesting
    # Arithmetic on sizes is left out, because it only shows that a rank's shapes became dynamic.
    operations = " ".join(_name(node) for node in nodes if _name(node) and _values(node))
    ending = getattr(gm, "compile_subgraph_reason", None)
    return CompiledGraph(
        backend=backend,
        code=code,
        model_inputs=_model_inputs(gm.graph, inputs),
        has_backward=any(node.target in differentiators for node in nodes),
        low_precision={"bfloat16": "bf16", "float16": "fp16"}.get(low, low),
        float32_matmul=any(map(_float32_matmul, nodes)),
        draws_random=any(map(_draws_random, nodes)),
        is_discrete=any(map(_is_discrete, nodes)),
        smooth_outputs=_smooth_outputs(gm.graph),
        has_custom_op=any(map(_is_custom_op, nodes)),
        buckets=[],
        digest=hashlib.sha256(operations.encode()).hexdigest()[:8],
        ends_at=tuple(ending.user_stack) if ending and ending.graph_break else (),
    )
