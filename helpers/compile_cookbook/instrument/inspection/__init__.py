"""This package inspects a run for the mistakes that a check's warnings report.

These mistakes are the same with and without torch.compile. Only eager runs are inspected, because a
hook or a patch cannot cause a graph break there.
"""

import inspect
import math

from torch import nn

from ...core.observations import Inspection
from ...core.system.paths import is_torchs, portable
from ...launch.in_rank.worker import own_rank
from ..compiler.graphs import Activity
from ..model.adapters import data_parallel_ranks
from ..recorder import OpenStep, Recorder
from .batches import Batches
from .names import NameWatcher
from .parameters import NeverUpdated, uninitialised
from .saves import watch_saves


def _place(module: nn.Module) -> tuple[str, int] | None:
    """Return the file and line of the module's `forward`, or of its `is_compiling` test if any."""
    try:
        forward = inspect.unwrap(type(module).forward)
        lines, first = inspect.getsourcelines(forward)
    # Some modules, such as TorchScript's, have no source.
    except (OSError, TypeError, ValueError, AttributeError):
        return None
    asks = (n for n, line in enumerate(lines) if "is_compiling" in line or "dynamo_comp" in line)
    return forward.__code__.co_filename, first + next(asks, 0)


def _places(modules: dict[str, nn.Module]) -> dict[str, str]:
    """Return the `file:line` of each module by name, except for torch's own layers."""
    by_class = {kind: _place(one) for kind, one in {type(m): m for m in modules.values()}.items()}
    shown = {
        kind: portable(f"{place[0]}:{place[1]}")
        for kind, place in by_class.items()
        if place and not is_torchs(place[0])
    }
    return {name: shown[type(one)] for name, one in modules.items() if type(one) in shown}


class Inspector:
    def __init__(self, recorder: Recorder, *, plain_names: bool) -> None:
        self._recorder, self._batches = recorder, Batches()
        self._never_updated = NeverUpdated(recorder.models)
        self._names = NameWatcher(recorder.models, plain=plain_names)
        self._uninitialised: dict[str, None] = {}
        self._places: dict[str, str] = {}
        self._root_count = 0
        watch_saves(recorder)
        recorder.on_begin.append(self._begin_step)
        recorder.on_end.append(self._end_step)

    def _begin_step(self, step: OpenStep) -> None:
        models = self._recorder.models
        if self._root_count < len(models.roots):
            self._root_count, self._places = len(models.roots), _places(models.named_modules())
            self._uninitialised |= dict.fromkeys(uninitialised(models, step.parameters))
        self._batches.end_step()
        self._never_updated.look(step)
        self._names.look(step)

    def _frozen(self, step: OpenStep) -> dict[str, int]:
        """Return the sizes of the frozen parameters in the modules that ran during training."""
        called = (
            m for m in self._recorder.models.modules(nn.Module) if id(m) in self._batches.called
        )
        own = {id(p) for module in called for p in module.parameters(recurse=False)}
        return {
            name: math.prod(one.layout.shape)
            for name, one in step.parameters.items()
            if id(one.parameter) in own and not one.parameter.requires_grad
        }

    def _end_step(self, number: int, step: OpenStep, activity: Activity) -> None:
        roots = self._recorder.models.roots
        inspection = Inspection(
            batches=tuple(self._batches.steps),
            first_input=self._batches.first_input,
            random_forward=self._batches.random_forward,
            data_ranks=frozenset(rank for root in roots for rank in data_parallel_ranks(root)),
            frozen=self._frozen(step),
            never_updated=self._never_updated.names(),
            stale_tensors=self._never_updated.stale,
            uninitialised=tuple(self._uninitialised),
            names=self._names.state(),
            places=self._places,
        )
        self._recorder.store.put("inspection", own_rank(), number, inspection)
