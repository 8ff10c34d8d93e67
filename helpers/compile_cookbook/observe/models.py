"""The models that a rank trains, and their tensors by name."""

import gc
import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, fx, nn

from ..core import torch_private
from . import adapters, structure
from .adapters import LocalParameter

T = TypeVar("T")


def live(kind: type[T]) -> list[T]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def live_modules() -> list[nn.Module]:
    """Every module in this process, except those that the compiler made."""
    return [
        module
        for module in live(nn.Module)
        if torch_private.is_constructed(module)
        and not isinstance(module, fx.GraphModule)
        and not torch_private.is_compilers_own(module)
    ]


def _pipeline_stages() -> dict[int, int]:
    """The stage of each parameter that torch.distributed.pipelining runs, by the parameter's id."""
    pipelining = sys.modules.get("torch.distributed.pipelining")
    stages: list[Any] = live(pipelining.PipelineStage.__base__) if pipelining else []
    return {id(p): stage.stage_index for stage in stages for p in stage.submod.parameters()}


def same_but_for_prefixes(these: Collection[str], those: Collection[str]) -> bool:
    """Whether two runs name the same parameters, though one may see them through a wrapper."""
    bare = ([name.partition(" in model ")[0] for name in names] for names in (these, those))
    pairs = zip(*bare, strict=False)
    return len(these) == len(those) and all(a.endswith(b) or b.endswith(a) for a, b in pairs)


class Models:
    """`roots` are outermost modules. A recipe names its own, and a script's are searched for."""

    def __init__(self) -> None:
        gc.freeze()  # What torch has imported need not be searched.
        self.roots: list[nn.Module] = []
        self._loose: list[Tensor] = []  # Parameters of an optimizer that are in no module.
        self._suffixes: dict[int, str] = {}  # For a root whose names clash with an earlier one's.

    def find(self, parameters: list[Tensor]) -> None:
        """Add the outermost modules that hold any of `parameters`."""
        known = {id(p) for root in self.roots for p in root.parameters()} | {*map(id, self._loose)}
        if not (
            wanted := {id(p): index for index, p in enumerate(parameters) if id(p) not in known}
        ):
            return
        gc.collect()
        modules = live_modules()
        inner = {id(child) for module in modules for child in module.children()}
        holders = []
        for root in (module for module in modules if id(module) not in inner):
            if held := [wanted[id(p)] for p in root.parameters() if id(p) in wanted]:
                order = min(held), -len(list(root.modules())), structure.nesting(root)
                holders.append((order, root))
                known |= set(map(id, root.parameters()))
        self.roots += [root for _, root in sorted(holders, key=lambda holder: holder[0])]
        self._loose += [parameter for parameter in parameters if id(parameter) not in known]

    def parameters(self) -> dict[str, LocalParameter]:
        found: dict[str, LocalParameter] = {}
        wrappers: dict[int, dict[str, Any]] = {}
        for root in self.roots:
            seen = {id(one.parameter) for one in found.values()}
            own = adapters.local_parameters(root).items()
            new = {name: one for name, one in own if id(one.parameter) not in seen}
            number = 1 + len(set(self._suffixes.values()))
            suffix = f" in model {number}" if found.keys() & new.keys() else ""
            suffix = self._suffixes.setdefault(id(root), suffix)
            found |= {name + suffix: one for name, one in new.items()}
            wrappers = adapters.wrapper_layouts(root) | wrappers
        for number, parameter in enumerate(self._loose, start=1):
            one = adapters.plain(parameter)
            if one.weight.untyped_storage().size():  # FSDP frees the copy that it gathered.
                found[f"tensor {number}, which is in no module"] = one
        stages = _pipeline_stages()
        for name, one in found.items():
            added = {} if one.layout.wrapper else wrappers.get(id(one.parameter), {})
            layout = replace(one.layout, stage=stages.get(id(one.parameter)), **added)
            found[name] = replace(one, layout=layout)
        return found

    def buffers(self, *, saved_only: bool) -> dict[str, Tensor]:
        return {
            name + self._suffixes[id(root)]: adapters.local(buffer)
            for root in self.roots
            for name, buffer in structure.buffers(root, saved_only=saved_only).items()
        }

    def modules(self, kind: type[T]) -> list[T]:
        return [m for root in self.roots for m in root.modules() if isinstance(m, kind)]
