"""Finding a script's models among the live objects, and what their parameters are called."""

import gc
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from .. import torch_private
from ..observe import structure

T = TypeVar("T")


def live(kind: type[T]) -> list[T]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def live_modules() -> list[nn.Module]:
    """Less those that the compiler made."""
    return [
        module
        for module in live(nn.Module)
        if torch_private.is_constructed(module)
        and not isinstance(module, fx.GraphModule)
        and not torch_private.is_compilers_own(module)
    ]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in vars(optimizer).get("param_groups", []) for p in group["params"]]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Layout:
    """Ranks that give a parameter the same `shard` should hold the same numbers."""

    shard: tuple[object, ...] = ()
    wrapper: str = ""  # What says so. With none, it may be a shard that was cut by hand.


def _layouts(root: nn.Module) -> dict[int, Layout]:
    found = {}
    if any(isinstance(parameter, DTensor) for parameter in root.parameters()):
        found = {id(parameter): Layout((), "DTensor") for parameter in root.parameters()}
    for module in root.modules():  # Outer wrappers come first, and inner ones overrule them.
        if isinstance(module, DDP):
            layout = Layout(tuple(dist.get_process_group_ranks(module.process_group)), "DDP")
            ignored = module.parameters_to_ignore
            named = module.module.named_parameters()
            found |= {id(parameter): layout for name, parameter in named if name not in ignored}
        elif isinstance(module, FSDP):
            whole = module.sharding_strategy == ShardingStrategy.NO_SHARD
            layout = Layout(() if whole else (module.rank,), "FSDP")
            found |= {id(parameter): layout for parameter in module.parameters()}
    for parameter in root.parameters():
        if isinstance(parameter, DTensor):
            places = zip(
                parameter.placements, parameter.device_mesh.get_coordinate() or (), strict=False
            )
            cut = tuple(index for placement, index in places if not placement.is_replicate())
            found[id(parameter)] = Layout(cut, "DTensor")
    return found


def same_but_for_prefixes(these: Collection[str], those: Collection[str]) -> bool:
    """Whether two runs name the same parameters, though one may see them through a wrapper."""
    bare = ([name.partition(" in model ")[0] for name in names] for names in (these, those))
    pairs = zip(*bare, strict=False)
    return len(these) == len(those) and all(a.endswith(b) or b.endswith(a) for a, b in pairs)


class Models:
    """The outermost modules that hold a parameter which an optimizer has stepped."""

    def __init__(self) -> None:
        gc.freeze()  # What torch has imported need not be searched.
        self.roots: list[nn.Module] = []
        self.names: dict[int, str] = {}
        self.layouts: dict[int, Layout] = {}
        self._kept: list[Tensor] = []  # So that no id above is used again.
        self._suffixes: dict[int, str] = {}

    def _add(self, root: nn.Module) -> None:
        named = structure.parameters(root)
        new = {name: p for name, p in named.items() if id(p) not in self.names}
        clashes = not set(self.names.values()).isdisjoint(new)
        number = 1 + len(set(self._suffixes.values()))
        suffix = self._suffixes[id(root)] = f" in model {number}" if clashes else ""
        self.names |= {id(p): name + suffix for name, p in new.items()}
        self.layouts = _layouts(root) | self.layouts
        self._kept += new.values()
        self.roots.append(root)

    def _search(self, wanted: list[Tensor]) -> None:
        gc.collect()
        modules = live_modules()
        inner = {id(child) for module in modules for child in module.children()}
        position = {id(parameter): index for index, parameter in enumerate(wanted)}
        holders = []
        for root in (module for module in modules if id(module) not in inner):
            if held := [position[id(p)] for p in root.parameters() if id(p) in position]:
                order = min(held), -len(list(root.modules())), structure.nesting(root)
                holders.append((order, root))
        for _, root in sorted(holders, key=lambda holder: holder[0]):
            self._add(root)
        for parameter in (p for p in wanted if id(p) not in self.names):
            self._kept.append(parameter)
            self.names[id(parameter)] = f"tensor {len(self._kept)}, which is in no module"

    def named(self, optimizer: Optimizer) -> dict[str, Tensor]:
        parameters = parameters_of(optimizer)
        if new := [parameter for parameter in parameters if id(parameter) not in self.names]:
            self._search(new)
        return {self.names[id(parameter)]: parameter for parameter in parameters}

    def buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds. The others are caches, which compiled code may skip."""
        return {
            name + self._suffixes[id(root)]: buffer
            for root in self.roots
            for name, buffer in structure.buffers(root, saved_only=True).items()
        }

    def modules(self, kind: type[T]) -> list[T]:
        return [m for root in self.roots for m in root.modules() if isinstance(m, kind)]

    def sizes(self) -> dict[int, tuple[int, int]]:
        """For each parameter, the elements on this rank and in all."""
        whole: dict[int, int] = {}
        for module in self.modules(FSDP):
            whole |= torch_private.unsharded_sizes(module)
        return {
            id(p): (local(p).numel(), whole.get(id(p), p.numel()))
            for root in self.roots
            for p in root.parameters()
        } or {id(p): (p.numel(), p.numel()) for p in self._kept}
