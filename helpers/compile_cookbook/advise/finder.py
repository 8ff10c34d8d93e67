"""This module finds the lines of a script that `advise` could change.

It runs on each rank of the eager run.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core import patches
from ..core.placements import Blocks, CompileSites, DdpUse, OptimizerUse, OwnCompile, Site, Target
from ..core.system.paths import is_library
from ..instrument.model import structure
from ..instrument.model.stack import child_path, class_names
from ..instrument.recorder import Recorder
from ..launch.in_rank.worker import own_rank
from . import sites
from .builders import Assignment, Builders, blocks_of

_OBSERVER = patches.Layer.OBSERVER


def _unwrapped(module: nn.Module) -> nn.Module:
    return structure.plain_modules(module)[0][1]


def _class_of(model: nn.Module) -> type:
    return type(model).__bases__[-1] if isinstance(model, FSDPModule) else type(model)


def _has_side_effects(model: nn.Module) -> bool:
    """Return whether the model has transformers modules and uses activation checkpointing."""
    modules = list(model.modules())
    checkpointed = any(
        vars(m).get("gradient_checkpointing") or "CheckpointWrapper" in class_names(m)
        for m in modules
    )
    return checkpointed and any(type(m).__module__.startswith("transformers.") for m in modules)


def _has_sdpa(model: nn.Module) -> bool:
    is_pretrained = "PreTrainedModel" in class_names(model)
    return is_pretrained and getattr(model.config, "_attn_implementation", None) == "sdpa"


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _target(
    model: nn.Module,
    site: Site,
    name: str,
    blocks: tuple[Blocks, ...],
    networks: tuple[str, ...] = (),
) -> Target:
    kind = _class_of(model).__name__
    return Target(site, name, kind, blocks, networks, _has_side_effects(model), _has_sdpa(model))


def _in_lightning(model: nn.Module) -> Target | None:
    """Return a target inside the LightningModule's class, unless a library defines it."""
    file = getattr(sys.modules.get(_class_of(model).__module__), "__file__", None)
    children = (
        name
        for name, child in model.named_children()
        if _is_trainable(child) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
    )
    networks = tuple(f"self{child_path(model, name)}" for name in children)
    if not (file and networks) or is_library(file):
        return None
    site = Site(inspect.getabsfile(_class_of(model)), (0, 0, 0, 0))
    return _target(model, site, "self", blocks_of(model, "self"), networks)


class SiteFinder:
    """After each step, this class stores the places that `advise` could change."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._builders = recorder, Builders()
        self._own_compiles: dict[OwnCompile, None] = {}
        self._made_at: dict[int, Site] = {}  # The key is the id of a DDP wrapper or an optimizer.
        self._optimizers: dict[int, OptimizerUse] = {}
        self._during_backward: tuple[Site, ...] = ()
        self._during_step: tuple[Site, ...] = ()
        self._files: dict[str, None] = {}
        patches.around(torch, "compile", _OBSERVER)(self._watched_compile)
        for kind in (DDP, Optimizer):
            patches.around(kind, "__init__", _OBSERVER)(self._watched_init)
        sites.around_backward(self._watched_backward)
        register_optimizer_step_pre_hook(self._before_step)
        recorder.on_end.append(lambda number, *_: self._store(number))

    def _watched_compile(self, compile: Any, model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(torch.compile, **options)
        caller, frames = patches.caller(), sites.users_frames()
        if caller.f_code is nn.Module.compile.__code__ and caller.f_back:
            caller = caller.f_back
        is_direct = bool(frames) and caller is frames[0]
        # A library may compile a function for itself, as flex_attention does.
        is_module = isinstance(getattr(model, "__self__", model), nn.Module)
        if frames and (is_direct or is_module) and not options.get("disable"):
            self._own_compiles[OwnCompile(sites.site_of(frames[0]), is_direct)] = None
        return compile(model, **options)

    def _watched_init(self, construct: Any, made: object, /, *args: Any, **kwargs: Any) -> None:
        frames = sites.users_frames()
        self._files |= dict.fromkeys(map(sites.file_of, frames))
        if frames and (isinstance(made, Optimizer) or patches.caller() is frames[0]):
            self._made_at[id(made)] = sites.site_of(frames[0])
        construct(made, *args, **kwargs)

    def _watched_backward(self, backward: Callable[[], None], tensors: object) -> None:
        self._during_backward = self._during_backward or sites.users_sites()
        backward()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        stack, kind = sites.users_sites(), type(optimizer)
        self._during_step = self._during_step or stack
        can_be_fused = "fused" in inspect.signature(kind.__init__).parameters
        self._optimizers[id(optimizer)] = OptimizerUse(
            self._made_at.get(id(optimizer)),
            kind.__name__,
            bool(vars(optimizer).get("defaults", {}).get("fused")),
            can_be_fused and kind.__module__.startswith("torch.optim."),
            stack[0] if stack else None,
        )

    def _is_shared(self, seen: Assignment) -> bool:
        """Return whether the same statement also built another model, such as a frozen copy."""
        alike = (one for one in self._builders.assignments if one.site == seen.site)
        return any(one.name == seen.name and one.module() is not seen.module() for one in alike)

    def _targets(self, root: nn.Module) -> Iterator[Target]:
        """Yield the best place to compile `root`, or else places for its trained children."""
        model = _unwrapped(root)
        assigned = [one for one in self._builders.assignments if one.module() is model]
        # A container is never called. Neither is a module that only holds the model and its copy.
        is_called = type(model).forward is not nn.Module.forward
        if "LightningModule" in class_names(model) and (found := _in_lightning(model)):
            yield found
        elif is_called and assigned:
            first = min(assigned, key=self._is_shared)
            yield _target(model, first.site, first.name, first.blocks)
        elif children := list(self._named_children(model)):
            yield from children
        elif is_called and (calls := self._builders.calls_that_made(model)):
            yield _target(model, calls[0], "", blocks_of(model, "model"))

    def _named_children(self, model: nn.Module) -> Iterator[Target]:
        for child in model.children():
            if any(map(self._recorder.models.is_optimized, child.parameters())):
                yield from (target for target in self._targets(child) if target.name)

    def _ddp_use(self, ddp: DDP) -> DdpUse:
        size = sum(parameter.nbytes for parameter in ddp.parameters() if parameter.requires_grad)
        site = self._made_at.get(id(ddp))
        return DdpUse(site, size, ddp.bucket_bytes_cap, ddp.gradient_as_bucket_view)

    def _store(self, number: int) -> None:
        models, self._builders.is_on = self._recorder.models, False
        targets = dict.fromkeys(target for root in models.roots for target in self._targets(root))
        names = {name for module in models.modules(nn.Module) for name in class_names(module)}
        self._files |= {
            site.file: None for site in (*self._during_step, *(t.site for t in targets))
        }
        found = CompileSites(
            tuple(targets),
            tuple(self._own_compiles),
            bool(names & {"FSDPModule", "FullyShardedDataParallel"}),
            tuple(map(self._ddp_use, models.modules(DDP))),
            tuple(self._optimizers.values()),
            self._during_backward,
            self._during_step,
            tuple(file for file in self._files if file.endswith(".py")),
        )
        self._recorder.store.put("sites", own_rank(), number, found)
