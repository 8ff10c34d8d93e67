"""This module times a script's steps on a rank, switching between compiled and eager steps."""

import random
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..core.placements import Times
from ..instrument.compiler import dynamo
from ..instrument.rank import Rank
from ..instrument.timer import WARM_UP_STEPS, StepTimer
from ..launch.in_rank.main import finish, report_status
from ..launch.in_rank.worker import own_rank
from . import sites


class TimedRun:
    """This class times each step, and chooses whether the next one runs compiled.

    Every rank shuffles the steps with the same seed, so the ranks agree without communicating.
    """

    def __init__(self, rank: Rank, rounds: int) -> None:
        self._rank, self._timer, self._times = rank, StepTimer(), Times()
        # Only the steps of the first optimizer that steps are counted.
        self._first_optimizer: Optimizer | None = None
        self._steps, shuffler = 0, random.Random(0)
        self._is_compiled_turn = [
            on for _ in range(rounds) for on in shuffler.sample([True, False], 2)
        ]
        if not rank.spec.compiled:
            dynamo.force_eager()
        sites.before_wrapper_or_optimizer(self._start)
        register_optimizer_step_post_hook(self._after_step)

    def _start(self, ddp: object) -> None:
        if not self._steps:
            self._timer.start()

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._first_optimizer is None and self._rank.is_rank():
            self._first_optimizer = optimizer
        if optimizer is not self._first_optimizer:
            return
        self._record_time(self._timer.seconds())
        self._steps += 1
        self._rank.store.put("times", own_rank(), 0, self._times)
        report_status(f"after optimizer step {self._steps}")
        if (turn := self._steps - 1 - WARM_UP_STEPS) == len(self._is_compiled_turn):
            finish()
        if turn >= 0:
            dynamo.set_eager(not self._is_compiled_turn[turn])
        self._timer.start()

    def _record_time(self, seconds: float) -> None:
        times = self._times
        if not self._steps:
            times.first_step = seconds
            self._timer.peak_bytes()
        elif self._steps <= WARM_UP_STEPS:
            times.warm_up.append(seconds)
            times.peak_bytes = max(times.peak_bytes, self._timer.peak_bytes())
        else:
            compiled = self._is_compiled_turn[self._steps - 1 - WARM_UP_STEPS]
            (times.compiled if compiled else times.eager).append(seconds)
