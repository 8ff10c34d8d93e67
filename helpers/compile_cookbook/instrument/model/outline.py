"""This module condenses a rank's modules into the few boxes that the nesting picture draws."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from traceback import FrameSummary
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from ...core.formats.outline import Box, Compiled
from ...core.formats.results import GraphBreak
from ...core.torch_private import compiled_methods, is_compiled_in_place
from . import structure
from .adapters import LocalParameter
from .break_sites import breaks_by_class

_MOST_CHILDREN, _MOST_NAMES = 10, 4
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_TITLES = {"OptimizedModule": "torch.compile(...)"}
_SHARDING_WRAPPERS = ("FullyShardedDataParallel", "DeepSpeedEngine")


@dataclass(frozen=True)
class _Weights:
    """This sums up the parameters of a module and of everything in it."""

    total: int = 0
    held: int = 0
    compiled: frozenset[bool] = frozenset()  # This has both values if only some ran compiled.
    # This has the number of ranks among which each layer is divided.
    divisions: frozenset[int] = frozenset()
    # Some of them ran compiled with no compiled module around them, as in a compiled step function.
    compiled_from_outside: bool = False

    def __add__(self, other: "_Weights") -> "_Weights":
        return _Weights(
            self.total + other.total,
            self.held + other.held,
            self.compiled | other.compiled,
            self.divisions | other.divisions,
            self.compiled_from_outside or other.compiled_from_outside,
        )


@dataclass
class _Node:
    kind: str  # This is the name of the module's class.
    names: list[str]  # These are its attribute names. An item of a list has none.
    weights: _Weights
    children: list["_Node"] = field(default_factory=list)
    count: int = 1
    is_wrapper: bool = False
    requested: str = ""  # This says how compile was applied, as it is shown after the name.
    fully_shard: bool = False
    compiled: Compiled = "none"
    broken: tuple[type, ...] = ()  # These classes of the module have graph breaks.
    has_layers: bool = False

    @property
    def is_marked(self) -> bool:
        return bool(self.is_wrapper or self.requested or self.fully_shard or self.broken)

    @property
    def is_block(self) -> bool:
        return self.has_layers and not self.names

    @property
    def status(self) -> tuple[object, ...]:
        return self.compiled, self.weights.divisions

    def signature(self) -> tuple[object, ...]:
        """Return a value that is equal for modules that would be drawn alike."""
        inside = [(child.names, child.count, child.signature()) for child in self.children]
        return self.kind, self.requested, self.fully_shard, self.broken, self.status, inside


def outline(
    roots: list[nn.Module],
    parameters: Mapping[str, LocalParameter],
    compiled: Collection[str],
    break_stacks: Mapping[GraphBreak, list[FrameSummary]],
) -> list[Box]:
    """Return one box for each of `roots`. `compiled` names the parameters that ran compiled."""
    modules = (module for root in roots for module in root.modules())
    breaks = breaks_by_class(modules, break_stacks) if break_stacks else Counter[type]()
    names = {id(local.parameter): name for name, local in parameters.items()}
    nodes, stages = [], []
    for root in roots:
        own = _own_parameters(root, parameters, names)
        reader = _Reader(own, parameters, compiled, breaks)
        nodes.append(_pruned(reader.read(root, [], in_compile=False), is_model=True))
        layouts = (parameters[name].layout for listed in own.values() for name in listed)
        stages.append(next((layout.stage for layout in layouts), None))
    # A class can be drawn several times. Its breaks go on one box, and preferably a compiled one.
    placed = Counter[int]()
    for node in sorted(_walk(nodes), key=lambda node: node.compiled == "none"):
        placed[id(node)] = sum(breaks.pop(kind, 0) for kind in node.broken)
    boxes = (_box(node, placed, share_is_given=False) for node in nodes)
    return [replace(box, stage=stage) for box, stage in zip(boxes, stages, strict=True)]


def _own_parameters(
    root: nn.Module, parameters: Mapping[str, LocalParameter], names: Mapping[int, str]
) -> dict[int, list[str]]:
    """Map the id of each module to the names of the parameters that it holds directly."""
    # FSDP1 may have replaced a module's parameters with one flat parameter, so those go by name.
    in_root, in_fsdp1 = set(map(id, root.parameters())), defaultdict[str, list[str]](list)
    for name, local in parameters.items():
        if local.layout.wrapper == "FSDP" and id(local.parameter) in in_root:
            in_fsdp1[name.rpartition(".")[0]].append(name)
    own = {}
    for prefix, module in structure.plain_modules(root):
        direct = (names[id(p)] for p in module.parameters(recurse=False) if id(p) in names)
        others = [name for name in direct if parameters[name].layout.wrapper != "FSDP"]
        own[id(module)] = others + in_fsdp1[prefix.removesuffix(".")]
    return own


def _division(local: LocalParameter) -> int:
    """Return the number of ranks among which a parameter is divided, however unevenly."""
    parameter, layout = local.parameter, local.layout
    spec: Any = getattr(parameter, "_spec", None) or getattr(parameter, "_st_info", None)
    if spec:
        sizes = zip(spec.mesh.shape, spec.placements, strict=True)
        return math.prod(size for size, placement in sizes if not placement.is_replicate())
    is_divided = layout.shard or layout.wrapper == "FSDP" or hasattr(parameter, "ds_id")
    return max(1, len(layout.group)) if is_divided else 1


def _class_name(module: nn.Module) -> str:
    # fully_shard changes a module's class, from Block to FSDPBlock for example.
    name = type(module).__name__
    return name.removeprefix("FSDP") if isinstance(module, FSDPModule) else name


def _compile_request(module: nn.Module) -> str:
    if is_compiled_in_place(module):
        return ".compile()"
    if structure.wrapped_under(module):
        return ""
    # torch.compiler.disable leaves the same attribute on a function as torch.compile does.
    methods = {name: vars(module)[name] for name in compiled_methods(module)}
    if hasattr(forward := getattr(type(module), "forward", None), "_torchdynamo_orig_callable"):
        methods.setdefault("forward", forward)
    names = [name for name, one in methods.items() if not getattr(one, "_torchdynamo_disable", 0)]
    first = "training_step" if "training_step" in names else next(iter(names), "")
    return first and f" with compiled {first}"


@dataclass(frozen=True)
class _Reader:
    """This class turns modules into nodes, with one node for each run of identical modules."""

    own: Mapping[int, list[str]]
    parameters: Mapping[str, LocalParameter]
    compiled: Collection[str]
    breaks: Collection[type]

    def read(self, module: nn.Module, names: list[str], *, in_compile: bool) -> _Node:
        node = self._bare(module, names)
        in_compile |= _is_requested(node)
        if inner := structure.wrapped_under(module):
            node.children = [self.read(getattr(module, inner), [], in_compile=in_compile)]
        else:
            children = self._children(module, in_compile=in_compile)
            node.children = _counted([one for one in children if _is_worth_drawing(one)])
        node.has_layers = bool(node.children)
        own = self._weights(self.own.get(id(module), []), in_compile=in_compile)
        weights = node.weights = sum((child.weights for child in node.children), own)
        if weights.compiled == {True}:
            from_outside = weights.compiled_from_outside and not node.is_wrapper
            node.compiled = "all" if in_compile or from_outside else "none"
        elif in_compile and True in weights.compiled:
            node.compiled = "part"
        return node

    def _bare(self, module: nn.Module, names: list[str]) -> _Node:
        return _Node(
            _class_name(module),
            names,
            _Weights(),
            is_wrapper=bool(structure.wrapped_under(module)),
            requested=_compile_request(module),
            fully_shard=isinstance(module, FSDPModule),
            broken=tuple(base for base in type(module).__mro__ if base in self.breaks),
        )

    def _children(self, module: nn.Module, *, in_compile: bool) -> Iterator[_Node]:
        """Yield the module's children, with the items of a container in the container's place."""
        is_list = isinstance(module, _CONTAINERS)
        for name, child in module.named_children():
            is_container = type(child) in _CONTAINERS and not self.own.get(id(child))
            is_block = is_list and isinstance(child, nn.Sequential)
            if is_container and not is_block and not self._bare(child, []).is_marked:
                yield from self._children(child, in_compile=in_compile)
            else:
                is_item = is_list and name.isdecimal()
                yield self.read(child, [] if is_item else [name], in_compile=in_compile)

    def _weights(self, names: list[str], *, in_compile: bool) -> _Weights:
        if not names:
            return _Weights()
        own = [self.parameters[name] for name in names]
        compiled = frozenset(name in self.compiled for name in names)
        # The largest parameter speaks for a layer, whose bias may be whole on every rank.
        largest = max(own, key=lambda local: math.prod(local.layout.shape))
        return _Weights(
            sum(math.prod(local.layout.shape) for local in own),
            sum(local.weight.numel() for local in own),
            compiled,
            frozenset({_division(largest)}),
            True in compiled and not in_compile,
        )


def _is_requested(node: _Node) -> bool:
    return bool(node.requested) or node.kind == "OptimizedModule"


def _is_worth_drawing(node: _Node) -> bool:
    """Leave out a module without parameters, unless a graph break happened in it."""
    return bool(node.weights.compiled or node.broken or any(map(_is_worth_drawing, node.children)))


def _total(nodes: list[_Node]) -> _Weights:
    return sum((node.weights for node in nodes), _Weights())


def _counted(nodes: list[_Node]) -> list[_Node]:
    """Replace each run of identical neighbours with one node. Plain layers keep their names."""

    def key(node: _Node) -> object:
        return node.signature() if node.is_marked or not node.names else id(node)

    runs = (list(run) for _, run in itertools.groupby(nodes, key))
    return [
        replace(run[0], names=[], count=len(run), weights=_total(run)) if run[1:] else run[0]
        for run in runs
    ]


def _walk(nodes: list[_Node]) -> Iterator[_Node]:
    for node in nodes:
        yield node
        yield from _walk(node.children)


def _pruned(node: _Node, *, is_model: bool, in_block: bool = False) -> _Node:
    """Drop the children that show nothing new, and merge neighbours that are treated alike."""
    inside = list(_walk(node.children))
    differs = any(one.is_marked or one.status != node.status for one in inside)
    leads_to_blocks = not in_block and any(one.is_block and one.count > 1 for one in inside)
    if not (is_model or differs or leads_to_blocks or node.is_wrapper):
        return replace(node, children=[])
    # A wrapper holds the model, and so does a module with one named child, as in Lightning.
    has_one_child = len(node.children) == 1 and bool(node.is_wrapper or node.children[0].names)
    holds_the_model = is_model and has_one_child
    children = [
        _pruned(
            child,
            is_model=holds_the_model,
            in_block=in_block or (child.is_block and not holds_the_model),
        )
        for child in node.children
    ]

    def key(child: _Node) -> object:
        return id(child) if child.is_marked or child.is_block or child.children else child.status

    merged = [_merged(list(run)) for _, run in itertools.groupby(children, key)]
    if len(merged) > _MOST_CHILDREN:
        merged[_MOST_CHILDREN - 2 : -1] = [_summary(merged[_MOST_CHILDREN - 2 : -1])]
    return replace(node, children=merged)


def _merged(run: list[_Node]) -> _Node:
    if len(run) == 1:
        return run[0]
    names = dict.fromkeys(name for node in run for name in node.names or [node.kind])
    return replace(run[0], names=list(names), count=1, weights=_total(run))


def _summary(nodes: list[_Node]) -> _Node:
    """Return one node that stands for modules that there is no room to draw."""
    states = {node.compiled for node in nodes}
    return _Node(
        f"{sum(max(node.count, len(node.names)) for node in nodes)} more modules",
        [],
        _total(nodes),
        compiled=states.pop() if len(states) == 1 else "part",
        broken=tuple(kind for node in _walk(nodes) for kind in node.broken),
    )


def _title(node: _Node) -> str:
    kind, names = _TITLES.get(node.kind, node.kind), node.names
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"and {len(names) - _MOST_NAMES + 1} more"]
    if node.is_wrapper:
        return ": ".join([*names, kind]) + node.requested
    return (", ".join(names) or kind) + node.requested


def _box(node: _Node, breaks: Mapping[int, int], *, share_is_given: bool) -> Box:
    weights = node.weights
    can_give_share = not share_is_given and (not node.is_wrapper or node.kind in _SHARDING_WRAPPERS)
    is_even = len(weights.divisions) == 1 or not node.children
    gives_share = can_give_share and is_even and max(weights.divisions, default=1) > 1
    return Box(
        _title(node),
        node.count,
        node.compiled,
        # Without parameters, nothing tells whether the module ran compiled.
        compile_requested=_is_requested(node) and bool(weights.compiled),
        fully_shard=node.fully_shard,
        held_share=round(weights.held / max(1, weights.total), 4) if gives_share else None,
        breaks=breaks[id(node)],
        children=[
            _box(child, breaks, share_is_given=share_is_given or gives_share)
            for child in node.children
        ],
    )
