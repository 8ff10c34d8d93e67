"""This module keeps track of a rank's optimizers and learning-rate schedulers."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core import patches
from .recorder import OpenStep, Recorder

_COUNTERS = ("last_epoch", "best", "num_bad_epochs")


@dataclass(frozen=True)
class SteppedGroup:
    optimizer: Optimizer
    position: int
    group: dict[str, Any]
    rate: float | None  # The learning rate that it had when the step began.


class Optimizers:
    def __init__(self, recorder: Recorder) -> None:
        self.stepping: list[SteppedGroup] = []  # These are the groups of the current step.
        self._has_ended = False
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._schedulers: list[weakref.ref[Any]] = []
        self._track(Optimizer, self._optimizers)
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            self._track(kind, self._schedulers)
        register_optimizer_step_pre_hook(self._before_step)
        recorder.on_end.append(self._end_step)

    def _track(self, kind: type, made: list[weakref.ref[Any]]) -> None:
        @patches.around(kind, "__init__", patches.Layer.OBSERVER)
        def watched_init(init: Any, instance: object, *args: Any, **kwargs: Any) -> None:
            init(instance, *args, **kwargs)
            made.append(weakref.ref(instance))

    def _end_step(self, number: int, step: OpenStep, activity: object) -> None:
        self._has_ended = True

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._has_ended:
            self.stepping, self._has_ended = [], False
        for position, group in enumerate(vars(optimizer).get("param_groups", [])):
            rate = None if group.get("lr") is None else float(group["lr"])
            self.stepping.append(SteppedGroup(optimizer, position, group, rate))

    def all(self) -> Iterator[Optimizer]:
        return (one for made in self._optimizers if (one := made()) is not None)

    def schedulers(self) -> dict[str, Any]:
        """Return the schedulers by the names of their classes. Repeated names get a number."""
        found: dict[str, Any] = {}
        for one in (one for made in self._schedulers if (one := made()) is not None):
            name = type(one).__name__
            found[f"{name} {len(found) + 1}" if name in found else name] = one
        return found

    def rates(self, step: OpenStep) -> dict[str, float]:
        """Return the step's learning rates, each under the name of its group's first parameter."""
        found: dict[str, float] = {}
        for one in (one for one in self.stepping if one.group["params"]):
            name = step.names.get(id(one.group["params"][0]), f"parameter group {one.position}")
            if one.rate is not None:
                found.setdefault(name, one.rate)
        return found

    def scheduler_counters(self) -> dict[str, float]:
        return {
            f"{name}.{key}": float(value)
            for name, scheduler in self.schedulers().items()
            for key in _COUNTERS
            if isinstance(value := vars(scheduler).get(key), int | float)
        }
