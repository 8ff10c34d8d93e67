"""This module decides when a script has been watched for long enough.

The ranks must decide this together. One rank may need more steps than the others, because it has an
extra optimizer or is still recompiling. If the others stopped, it would hang in a collective. The
ranks communicate through files, because a collective that we added could be paired with one of the
script's.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.algorithms.join import Join

from ..core import patches
from ..launch.in_rank.main import count_as_finished, count_as_running, finish, finish_all_ranks
from ..launch.in_rank.worker import own_rank, own_world_size
from .compilation import CompilationWatcher
from .further import Further
from .hooks import OptimizerHooks
from .rank import Rank

_LEAST_SECONDS_TO_WAIT = 10.0


@dataclass(frozen=True)
class _Progress:
    iterations: int = 0  # This counts the steps of the rank's busiest optimizer.
    steps: int = 0  # This counts the steps of all of the rank's optimizers.
    wants_to_record: bool = False
    wants_to_go_on: bool = False
    has_ended: bool = False

    def has_caught_up_with(self, other: "_Progress") -> bool:
        if self.has_ended or self.iterations != other.iterations:
            return self.has_ended or self.iterations > other.iterations
        return not self.wants_to_go_on or self.steps >= other.steps


class Stopper:
    def __init__(
        self, rank: Rank, further: Further | None, *, steps: int, watch_until: float
    ) -> None:
        """`watch_until` is the wall-clock time after which recompiles are no longer waited for."""
        self._rank, self._recorder = rank, rank.recorder
        self._compilation = CompilationWatcher(rank.recorder)
        self._steps, self._watch_until, self._further = steps, watch_until, further
        self._has_seen_first_steps = False
        self._started = self._last_step = time.monotonic()
        self._longest_step, self._has_waited_in_vain = 0.0, False
        patches.around(Join, "__exit__", patches.Layer.OBSERVER)(self._leave_join)

    def after_step(self, hooks: OptimizerHooks) -> None:
        """Publish this rank's progress, and end the process if no rank needs another step."""
        recorder, now = self._recorder, time.monotonic()
        steps = len(recorder.losses)
        if steps > 1:
            self._longest_step = max(self._longest_step, now - self._last_step)
        self._last_step = now
        wants_to_record = recorder.keeps_tensors and self._needs_more_steps(hooks)
        goes_on = wants_to_record or steps < self._rank.runs_to_step or self._awaits_recompiles()
        if self._rank.has_enough_steps:
            goes_on = not self._rank.has_enough_steps()
            wants_to_record &= goes_on
        own = _Progress(recorder.iterations, steps, wants_to_record, goes_on)
        self._publish(own)
        if wants_to_record:
            return
        if goes_on:
            recorder.keeps_tensors &= any(
                peer.wants_to_record for peer in self._peers(own).values()
            )
            return
        count_as_finished()
        peers = self._peers(own)
        if not any(peer.wants_to_go_on for peer in peers.values()):
            finish_all_ranks()  # A peer may be waiting for this rank in a collective.
            finish()
        count_as_running()
        recorder.keeps_tensors &= any(peer.wants_to_record for peer in peers.values())

    def _needs_more_steps(self, hooks: OptimizerHooks) -> bool:
        self._has_seen_first_steps = self._has_seen_first_steps or hooks.has_seen(self._steps)
        goes_further = bool(self._further and self._further.after_step(self._has_seen_first_steps))
        is_asked_for = len(self._recorder.losses) < self._rank.records_to_step
        return not self._has_seen_first_steps or goes_further or is_asked_for

    def script_ended(self) -> None:
        self._recorder.end_run()
        self._publish(_Progress(has_ended=True))

    def _publish(self, progress: _Progress) -> None:
        self._recorder.store.put("progress", own_rank(), 0, progress)

    def _peers(self, own: _Progress) -> dict[int, _Progress]:
        """Wait until every other rank has got as far as this one, and return the progress of each.

        The wait has a time limit. A rank without an optimizer never reports, and one whose
        optimizers step at another rate may be waiting for this rank in a collective.
        """
        if not self._recorder.keeps_tensors and own.wants_to_go_on:
            return {}
        now, store = time.monotonic(), self._recorder.store
        patience = max(_LEAST_SECONDS_TO_WAIT, 3 * (now - self._started))
        give_up_at = now + (3 * self._longest_step if self._has_waited_in_vain else patience)
        numbers = [number for number in range(own_world_size()) if number != own_rank()]
        while True:
            peers = {number: store.get("progress", number, [0]) for number in numbers}
            have_caught_up = all(peer and peer.has_caught_up_with(own) for peer in peers.values())
            if have_caught_up or time.monotonic() > give_up_at:
                self._has_waited_in_vain |= not have_caught_up
                return {number: peer or _Progress() for number, peer in peers.items()}
            time.sleep(0.005)

    def _awaits_recompiles(self) -> bool:
        """Return whether to keep training because compilation has not settled and time remains."""
        if not self._rank.runs_until_settled or self._compilation.is_settled():
            return False
        if time.time() + 2 * self._longest_step < self._watch_until:
            return True
        recorder, state = self._recorder, replace(self._compilation.state, out_of_time=True)
        recorder.store.put("compilation", own_rank(), len(recorder.losses), state)
        return False

    def _leave_join(
        self, leave: Callable[..., None], join: Join, exception_type: Any, *rest: Any
    ) -> None:
        """Finish a rank that runs out of batches under `Join`, once its peers no longer need it."""
        if exception_type or not self._recorder.losses or not vars(join).get("_enable"):
            return leave(join, exception_type, *rest)
        self.script_ended()
        count_as_finished()
        leave(join, exception_type, *rest)
        finish()
