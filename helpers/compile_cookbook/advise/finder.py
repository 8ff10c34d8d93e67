"""This module finds where a call to compile could be added, and what the model is called there.

It runs on each rank of the eager run.
"""

import inspect
import linecache
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel as DDP

from ..core import patches
from ..core.placements import CompileSites, Site, Target
from ..core.system.paths import is_library
from ..instrument.model import structure
from ..instrument.model.stack import child_path, class_names, repeated_blocks
from ..instrument.recorder import Recorder
from ..launch.in_rank.worker import own_rank
from . import sites


@dataclass(frozen=True)
class _NamedModule:
    """The user's code could refer to `module` as `expression` when it was at `site`."""

    site: Site
    expression: str
    module: weakref.ref[nn.Module]
    blocks: list[tuple[str, str, int]]
    at_ddp: bool


def _named_modules(frame: FrameType) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module that the frame can reach, with an expression that refers to it.

    This searches the frame's variables and their attributes, such as `self.model`. For a wrapper,
    it yields the module inside.
    """
    values = [(name, value) for name, value in frame.f_locals.items() if name.isidentifier()]
    used = (name for name in frame.f_code.co_names if name not in frame.f_locals)
    values += [(name, frame.f_globals[name]) for name in used if name in frame.f_globals]
    owners = [(n, v) for n, v in values if not issubclass(type(v), ModuleType | type | nn.Module)]
    for name, owner in owners:
        attributes = inspect.getattr_static(owner, "__dict__", None) and vars(owner)
        values += [(f"{name}.{key}", value) for key, value in dict(attributes or {}).items()]
    for name, value in values:
        if issubclass(type(value), nn.Module) and "_modules" in vars(value):
            while inner := structure.wrapped_under(value):
                name, value = name + child_path(value, inner), getattr(value, inner)
            yield name, value


def _unwrapped(module: nn.Module) -> nn.Module:
    return structure.plain_modules(module)[0][1]


def _describe(blocks: list[tuple[str, str, int]]) -> str:
    """Summarise the repeated blocks in a text such as `4 × Block`."""
    counts = Counter[str]()
    for _, kind, count in blocks:
        counts[kind] += count
    return ", ".join(f"{count} × {kind}" for kind, count in counts.items())


def _has_side_effects(model: nn.Module) -> bool:
    """Return whether the model has transformers modules and uses activation checkpointing."""
    modules = list(model.modules())
    checkpointed = any(
        vars(m).get("gradient_checkpointing") or "CheckpointWrapper" in class_names(m)
        for m in modules
    )
    return checkpointed and any(type(m).__module__.startswith("transformers.") for m in modules)


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class SiteFinder:
    """This class notes the modules in scope whenever a DDP wrapper or an optimizer is made.

    After each step, it stores the places at which the models that were trained could be compiled.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._seen: list[_NamedModule] = []
        self._ddp_calls: dict[int, Site] = {}  # The key is the id of the DDP wrapper.
        self._own_compiles: dict[str, None] = {}
        sites.before_wrapper_or_optimizer(self._note_modules)
        sites.on_own_compile(self._note_compile)
        recorder.on_end.append(lambda number, *_: self._store(number))

    def _note_compile(self, model: object, where: str, compile: Callable[[], Any]) -> Any:
        self._own_compiles[where] = None
        return compile()

    def _note_modules(self, ddp: DDP | None) -> None:
        at_ddp = ddp is not None
        for frame in (frames := sites.users_frames()):
            line, column, *_ = (site := sites.site_of(frame)).span
            # A line cannot be inserted between two statements that share a line.
            if ";" in linecache.getline(site.file, line)[:column]:
                continue
            self._seen += [
                _NamedModule(
                    site, name, weakref.ref(module), list(repeated_blocks(module, name)), at_ddp
                )
                for name, module in _named_modules(frame)
            ]
        if at_ddp and frames and patches.caller() is frames[0]:
            self._ddp_calls[id(ddp)] = sites.site_of(frames[0])

    def _in_lightning(self, model: nn.Module) -> Target | None:
        """Return a target inside the LightningModule's class, unless a library defines it."""
        model_class = type(model).__bases__[-1] if isinstance(model, FSDPModule) else type(model)
        file = getattr(sys.modules.get(model_class.__module__), "__file__", None)
        if not file or is_library(file):
            return None
        has_torch = "torch" in vars(sys.modules[model_class.__module__])
        site = Site(inspect.getabsfile(model_class), (0, 0, 0, 0), has_torch, model_class.__name__)
        lists = nn.ModuleList | nn.ModuleDict
        children = (
            n
            for n, child in model.named_children()
            if _is_trainable(child) and not isinstance(child, lists)
        )
        networks = tuple(f"self{child_path(model, name)}" for name in children)
        return self._target(site, networks, list(repeated_blocks(model, "self")), model, None)

    def _target(
        self,
        site: Site,
        models: tuple[str, ...],
        blocks: list[tuple[str, str, int]],
        model: nn.Module,
        ddp_call: Site | None,
    ) -> Target:
        paths = tuple(path for path, _, _ in blocks)
        return Target(site, models, paths, _describe(blocks), ddp_call, _has_side_effects(model))

    def _is_shared(self, seen: _NamedModule) -> bool:
        """Return whether the same expression also meant another model at the same site.

        That happens in a helper function that is called to wrap two models.
        """
        alike = (
            one for one in self._seen if (one.site, one.expression) == (seen.site, seen.expression)
        )
        return any(other.module() is not seen.module() for other in alike)

    def _targets(self, root: nn.Module) -> Iterator[Target]:
        """Yield the best place to compile `root`, or else places for its trained children."""
        model = _unwrapped(root)
        if "LightningModule" in class_names(model) and (found := self._in_lightning(model)):
            yield found
        elif seen := [one for one in self._seen if one.module() is model]:
            first = min(seen, key=lambda one: (self._is_shared(one), not one.at_ddp))
            wrappers = (one for one in root.modules() if isinstance(one, DDP))
            call = next((self._ddp_calls.get(id(ddp)) for ddp in wrappers), None)
            yield self._target(first.site, (first.expression,), first.blocks, model, call)
        else:  # The module may be a container that was created later, such as an EMA.
            for child in filter(_is_trainable, model.children()):
                if any(map(self._recorder.models.is_optimized, child.parameters())):
                    yield from self._targets(child)

    def _store(self, number: int) -> None:
        roots = self._recorder.models.roots
        targets = dict.fromkeys(target for root in roots for target in self._targets(root))
        names = {
            name for root in roots for module in root.modules() for name in class_names(module)
        }
        shards = bool(names & {"FSDPModule", "FullyShardedDataParallel"})
        compile_sites = CompileSites(tuple(targets), tuple(self._own_compiles), shards)
        self._recorder.store.put("sites", own_rank(), number, compile_sites)
