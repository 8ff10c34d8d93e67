"""On a rank: timing a script's steps, with compile on and off in turns. Nothing is recorded."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...core.orders import Times
from ...launch.rank import finish, report_status
from ...launch.worker import own_rank
from ...observe import dynamo, meters
from ..attach.plan import Plan
from . import sites

WARM_UP = 3  # Steps after the first. DDP rebuilds its buckets in the second.


class Timer:
    """Every rank draws the same turns, so none has to ask another."""

    def __init__(self, plan: Plan, is_watched: Callable[[], bool]) -> None:
        self._plan, self._is_watched, self._times = plan, is_watched, Times()
        self._first: Optimizer | None = None  # A step is one of this optimizer's.
        self._steps, self._last, self._cuda = 0, 0.0, False
        shuffler, rounds = random.Random(0), plan.spec.timed_rounds or 0
        self._turns = [on for _ in range(rounds) for on in shuffler.sample([True, False], 2)]
        if not plan.spec.compiled:
            dynamo.force_eager()
        sites.before_wrapper_or_optimizer(self._start)
        register_optimizer_step_post_hook(self._after_step)

    def _start(self, at_ddp: bool) -> None:
        if not self._steps:
            self._last = meters.clock(cuda=False)

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._first is None and self._is_watched():
            self._first = optimizer
            self._cuda = any(p.is_cuda for group in optimizer.param_groups for p in group["params"])
        if optimizer is not self._first:
            return
        self._note(meters.clock(cuda=self._cuda) - self._last)
        self._steps += 1
        self._plan.store.put("times", own_rank(), 0, self._times)
        report_status(f"after optimizer step {self._steps}")
        if (turn := self._steps - 1 - WARM_UP) == len(self._turns):
            finish()
        if turn >= 0:
            dynamo.set_eager(not self._turns[turn])
        self._last = meters.clock(cuda=self._cuda)

    def _note(self, seconds: float) -> None:
        times = self._times
        if not self._steps:
            times.first_step = seconds
            meters.peak_bytes(cuda=self._cuda)
        elif self._steps <= WARM_UP:
            times.warm_up.append(seconds)
            times.peak_bytes = max(times.peak_bytes, meters.peak_bytes(cuda=self._cuda))
        else:
            compiled = self._turns[self._steps - 1 - WARM_UP]
            (times.compiled if compiled else times.eager).append(seconds)
