"""This module times a script's steps on a rank.

After the first step and the warm-up, a few steps run under the `Clock`, which shows where their
time goes. The steps that are compared between runs come last, and nothing watches them.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ..core import patches, torch_private
from ..core.formats.advice import LEAST_ROUNDS, Breakdown, steps_in_a_round
from ..core.placements import Times
from ..instrument.compiler import dynamo
from ..instrument.rank import Rank
from ..instrument.timer import WARM_UP_STEPS, StepTimer
from ..launch.in_rank.main import finish, report_status
from ..launch.in_rank.worker import own_rank
from . import sites
from .clock import Clock

CLOCKED_STEPS = 4
# The first timed run takes steps for about this long, within these limits on their number.
_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 4, 12, 100
# The GPU counts as waiting if the host needs this share of the compiled code's time to launch it.
_LAUNCH_BOUND = 0.7


class TimedRun:
    def __init__(self, rank: Rank, steps: int | None) -> None:
        """If `steps` is None, the ranks agree on a number once they know how long a step takes."""
        self._rank, self._wanted, self._times = rank, steps, Times()
        self._timer, self._clock = StepTimer(), Clock()
        # Only the steps of the first optimizer that steps are counted.
        self._first_optimizer: Optimizer | None = None
        self._number = self._backward_passes = self._passes_before = self._graphs_before = 0
        self._last_clocked = 1 + WARM_UP_STEPS + CLOCKED_STEPS
        self._clocked: list[tuple[Counter[str], Counter[str]]] = []
        self._rates: set[float] = set()
        self._must_drain = False
        if not rank.spec.compiled:
            dynamo.force_eager()
        layer = patches.Layer.OBSERVER
        patches.around(Optimizer, "__init__", layer)(self._watched_optimizer)
        patches.around(_MultiProcessingDataLoaderIter, "_next_data", layer)(self._next_batch)
        sites.around_backward(torch_private.untraced(self._watched_backward))
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def _watched_optimizer(self, construct: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self._number:
            self._timer.start()
        construct(*args, **kwargs)

    def _next_batch(self, fetch: Callable[[Any], Any], batches: Any) -> Any:
        """Once, throw away the batches that a loader's workers prepared while the model compiled.

        They would hide a slow loader for many steps, and so make compile look like a gain.
        """
        if self._must_drain:
            self._must_drain, self._times.loader_workers = False, batches._num_workers
            ready = batches._num_workers * batches._prefetch_factor
            has_length = isinstance(batches._dataset, Sized)
            if not has_length or len(batches) - batches._num_yielded > 2 * ready:
                for _ in range(ready):
                    fetch(batches)
        return fetch(batches)

    def _watched_backward(self, backward: Callable[[], None], tensors: object) -> None:
        self._backward_passes += 1
        self._clock.before_backward(tensors)
        backward()
        self._clock.after_backward()

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._clock.before_optimizer()

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._clock.after_optimizer()
        if self._first_optimizer is None and self._rank.is_rank():
            self._first_optimizer = optimizer
        # DeepSpeed's ZeRO calls `step` once for each parameter group, after one backward pass.
        is_repeated = 0 < self._passes_before == self._backward_passes
        if optimizer is not self._first_optimizer or is_repeated:
            return
        self._number, self._passes_before = self._number + 1, self._backward_passes
        self._end_step(self._timer.seconds())
        if isinstance(rate := optimizer.param_groups[0].get("lr"), float):
            self._rates.add(rate)
        self._times.rate_changes = len(self._rates) > 1
        self._rank.store.put("times", own_rank(), 0, self._times)
        report_status(f"after optimizer step {self._number}")
        if self._number >= self._last_clocked and len(self._times.steps) == self._wanted:
            finish()
        self._must_drain = self._number == WARM_UP_STEPS
        self._timer.start()
        if WARM_UP_STEPS < self._number < self._last_clocked:
            self._graphs_before = self._clock.graphs
            self._clock.start()

    def _end_step(self, seconds: float) -> None:
        times, number = self._times, self._number
        if number == 1:
            times.first_step = seconds
            self._timer.peak_bytes()
        elif number <= 1 + WARM_UP_STEPS:
            times.peak_bytes = max(times.peak_bytes, self._timer.peak_bytes())
            in_a_round = steps_in_a_round(times.loader_workers)
            self._last_clocked = (
                1 + WARM_UP_STEPS + math.ceil(CLOCKED_STEPS / in_a_round) * in_a_round
            )
        elif number <= self._last_clocked:
            parts = self._clock.stop()
            if self._clock.graphs == self._graphs_before:  # A recompile is not a usual step.
                self._clocked.append(parts)
            if number == self._last_clocked:
                self._end_clocked_steps(seconds)
        else:
            times.steps.append(seconds)

    def _end_clocked_steps(self, seconds: float) -> None:
        if self._clocked:
            parts, on_host = (
                sum(side, Counter[str]()) for side in zip(*self._clocked, strict=True)
            )
            means = {part: total / len(self._clocked) for part, total in parts.items()}
            self._times.breakdown = Breakdown(**means)
            self._times.waits_for_launches = on_host["compiled"] > _LAUNCH_BOUND * parts["compiled"]
            seconds = statistics.fmean(sum(step.values()) for step, _ in self._clocked)
        if self._wanted is None:
            fewest = max(_FEWEST_STEPS, LEAST_ROUNDS * steps_in_a_round(self._times.loader_workers))
            proposal = max(fewest, min(_MOST_STEPS, int(_SECONDS / seconds)))
            self._wanted = self._rank.store.agree_on("timed_steps", proposal)
