"""This module finds the models that a rank trains, and names their tensors."""

import gc
import sys
from dataclasses import replace
from gc import freeze  # A script's own calls of `gc.freeze` are made to do nothing.
from typing import Any, TypeVar

from torch import Tensor, fx, nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.parallel import DistributedDataParallel as DDP

from ...core import torch_private
from . import adapters, structure
from .adapters import LocalParameter

T = TypeVar("T")


def live(kind: type[T]) -> list[T]:
    """Return every instance of `kind` that the garbage collector tracks and has not frozen."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def live_modules() -> list[nn.Module]:
    """Return every module in this process, except those that the compiler made."""
    return [
        module
        for module in live(nn.Module)
        if torch_private.is_constructed(module)
        and not isinstance(module, fx.GraphModule)
        and not torch_private.is_compilers_own(module)
    ]


def outermost_modules() -> list[nn.Module]:
    modules = live_modules()
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def _pipeline_stages() -> dict[int, int]:
    """Map the id of each parameter that torch.distributed.pipelining runs to its stage."""
    pipelining = sys.modules.get("torch.distributed.pipelining")
    stages: list[Any] = live(pipelining.PipelineStage.__base__) if pipelining else []
    return {id(p): stage.stage_index for stage in stages for p in stage.submod.parameters()}


def _naming_root(root: nn.Module, wanted: set[int]) -> tuple[bool, nn.Module]:
    """Return whether no DDP or FSDP wrapper was found, and the module that names start from.

    Names start from the wrapper if it holds the wanted parameters, because a module around it, such
    as an EMA, may exist on only one rank. Otherwise they start from `root`.
    """
    held = wanted & set(map(id, root.parameters()))
    for module in filter(structure.wrapped_under, root.modules()):
        parallel = any(isinstance(inner, DDP | FSDP) for inner in module.modules())
        if parallel and held <= set(map(id, module.parameters())):
            return False, module
    return True, root


class Models:
    """This class keeps the outermost modules that a rank trains, in `roots`.

    A recipe says which modules those are. For a script, `find` searches for them.
    """

    def __init__(self) -> None:
        # This keeps the objects that exist so far, such as torch's own, out of later searches.
        freeze()
        self.roots: list[nn.Module] = []
        # These are the tensors that were passed to `find`, by id.
        self._optimized: dict[int, Tensor] = {}
        # This has the same tensors, and also those passed only to `note_stepped`.
        self._stepped: dict[int, Tensor] = {}
        self._names: dict[int, str] = {}  # These are the names of the tensors in `_optimized`.
        # A root gets a suffix if its names clash with those of an earlier root.
        self._suffixes: dict[int, str] = {}

    def find(self, parameters: list[Tensor]) -> None:
        """Add the outermost modules that hold any of `parameters`."""
        new = {id(p): index for index, p in enumerate(parameters) if id(p) not in self._optimized}
        self._optimized |= {id(parameter): parameter for parameter in parameters}
        self.note_stepped(parameters)
        known = (id(parameter) for root in self.roots for parameter in root.parameters())
        if not (wanted := new.keys() - known if new else set()):
            return
        gc.collect()
        holders = {}
        for outermost in outermost_modules():
            if held := [new[id(p)] for p in outermost.parameters() if id(p) in wanted]:
                is_unwrapped, root = _naming_root(outermost, wanted)
                holders[root] = (
                    min(held),
                    is_unwrapped,
                    -len(list(root.modules())),
                    structure.nesting(root),
                )
        self.roots += sorted(holders, key=holders.__getitem__)

    def note_stepped(self, parameters: list[Tensor]) -> None:
        self._stepped |= {id(parameter): parameter for parameter in parameters}

    def parameters(self) -> dict[str, LocalParameter]:
        """Return this rank's parameters by name, including optimized tensors in no module."""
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
        named = {id(one.parameter): name for name, one in found.items()}
        for number, (key, parameter) in enumerate(self._optimized.items(), start=1):
            name = self._names.setdefault(
                key, named.get(key, f"tensor {number}, which is in no module")
            )
            if key not in named and adapters.has_values(parameter):
                found[name] = adapters.by_kind(parameter)
        stages = _pipeline_stages()
        for name, one in found.items():
            added = {} if one.layout.wrapper else wrappers.get(id(one.parameter), {})
            layout = replace(one.layout, stage=stages.get(id(one.parameter)), **added)
            found[name] = replace(one, layout=layout)
        return found

    def is_optimized(self, tensor: Tensor) -> bool:
        """Return whether `tensor` belongs to an optimizer that has stepped."""
        return id(tensor) in self._stepped

    def optimized(self) -> list[Tensor]:
        return list(self._stepped.values())

    def named_modules(self) -> dict[str, nn.Module]:
        """Return the modules by their names in the plain model. The model's own name is empty."""
        found: dict[int, tuple[str, nn.Module]] = {}
        for root in self.roots:
            for prefix, module in structure.plain_modules(root):
                name = prefix.removesuffix(".") + self._suffixes[id(root)]
                found.setdefault(id(module), (name, module))
        return dict(found.values())

    def buffers(self, *, saved_only: bool) -> dict[str, Tensor]:
        return {
            name + self._suffixes[id(root)]: adapters.local(buffer)
            for root in self.roots
            for name, buffer in structure.buffers(root, saved_only=saved_only).items()
        }

    def modules(self, kind: type[T]) -> list[T]:
        return [m for root in self.roots for m in root.modules() if isinstance(m, kind)]
