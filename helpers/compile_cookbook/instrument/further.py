"""This module takes a script past its first steps, into the next epoch and while steps are cheap.

The first run decides how far to go, from the time and the size of its first steps. Every run that
follows it uses that decision, so that all of them train on the same batches.
"""

import math
import sys
import threading
import time

from ..core.observations import Reach
from ..core.recording import Event
from ..core.system.paths import current_line
from ..launch.in_rank.main import finish_all_ranks
from ..launch.in_rank.worker import own_rank, own_world_size
from . import room
from .epochs import Epochs
from .rank import Rank
from .recorder import OpenStep

# Steps are cheap until there have been this many, or until one of the next two budgets is used up.
_MOST_STEPS = 50
_SECONDS = 5.0
_TENSORS = 1200  # Each parameter counts once in each step.
_STEPS_IN_NEXT_EPOCH = 2
_LEAST_PATIENCE = 30.0  # The seconds that validation, saving and the further steps may take in all.


class Further:
    def __init__(
        self, rank: Rank, first_steps: int, deadline: float, *, shortens_epochs: bool
    ) -> None:
        """`deadline` is the wall-clock time at which the first run is ended, wherever it is."""
        self._rank, self._recorder = rank, rank.recorder
        self._first_steps, self._deadline = first_steps, deadline
        self._epochs = Epochs(rank.recorder, first_steps)
        self._shortens_epochs = shortens_epochs
        self._reach: Reach | None = None
        self._times: list[float] = []  # When each step of the busiest optimizer ended.
        self._tensors = self._bytes = 0
        self._timer: threading.Timer | None = None
        self._has_started = False
        rank.recorder.on_begin.append(self._measure)

    def _measure(self, step: OpenStep) -> None:
        self._tensors += len(step.before)
        for local in step.updated.values():
            self._bytes += self._recorder.recorded_bytes(local)

    def after_step(self, has_seen_first_steps: bool) -> bool:
        """Return whether another step should be recorded."""
        steps = self._recorder.iterations
        if steps > len(self._times):
            self._times.append(time.monotonic())
        if steps < self._first_steps:
            return True
        if self._reach is None:
            self._reach = self._decide()
        if has_seen_first_steps and not self._has_started and steps < self._reach.last_step:
            self._start(self._reach)
        if steps >= self._reach.last_step and self._timer:
            self._timer.cancel()
        return steps < self._reach.last_step

    def _step_seconds(self) -> float:
        return self._times[-1] - self._times[-2] if len(self._times) > 1 else 0.0

    def _decide(self) -> Reach:
        if not (followed := self._rank.followed):
            return self._recorder.store.agree_on("reach", self._propose())
        reach: Reach = followed.agreed("reach") or Reach(0, 0)
        ranks = range(own_world_size())
        if any(followed.get("stall", rank, [0]) for rank in ranks):
            reached = (followed.get("progress", rank, [0]) for rank in ranks)
            counts = [one.iterations for one in reached if one and not one.has_ended]
            return Reach(min(counts, default=0), reach.first_epoch_end)
        return reach

    def _propose(self) -> Reach:
        steps, seconds = self._recorder.iterations, max(self._step_seconds(), 1e-6)
        cheap = min(
            _MOST_STEPS,
            steps + _SECONDS / seconds,
            _TENSORS * steps / max(1, self._tensors),
            room.WHOLE_BYTES * steps / max(1, 2 * self._bytes),
        )
        last_step = max(steps, math.floor(cheap))
        first_epoch_end = max(steps, last_step // 2)
        if self._shortens_epochs and self._epochs.has_training_loader():
            last_step = max(last_step, first_epoch_end + _STEPS_IN_NEXT_EPOCH)
        if time.time() + 2 * seconds > self._deadline:
            last_step = steps
        return Reach(last_step, first_epoch_end)

    def _start(self, reach: Reach) -> None:
        self._has_started = True
        self._recorder.store.note(Event.WENT_FURTHER)
        if self._shortens_epochs:
            self._epochs.start_shortening(reach.first_epoch_end)
        if not self._rank.followed:
            patience = max(_LEAST_PATIENCE, 20 * self._step_seconds())
            seconds = min(patience, self._deadline - time.time())
            self._timer = threading.Timer(seconds, self._give_up, [threading.get_ident()])
            self._timer.daemon = True
            self._timer.start()

    def _give_up(self, thread: int) -> None:
        """End the run, which is in a long evaluation or hangs. Its steps so far are compared."""
        where = current_line(sys._current_frames().get(thread))
        self._recorder.store.put("stall", own_rank(), 0, where)
        time.sleep(0.5)  # The other ranks record their lines too.
        finish_all_ranks()
