"""On a rank: when a script has been watched for long enough."""

import time
from dataclasses import replace
from typing import Any

from torch.distributed.algorithms.join import Join

from ..launch.rank import count_as_finished, finish
from ..launch.worker import own_rank, own_world_size
from ..observe.compilation import CompilationWatcher
from ..observe.hooks import OptimizerHooks
from ..observe.recorder import Recorder
from .attach.plan import Plan


class Stopper:
    """After the steps that were asked for, all ranks go on for as long as one has not settled."""

    def __init__(self, plan: Plan, recorder: Recorder, compilation: CompilationWatcher) -> None:
        self._settings, self._recorder, self._compilation = (
            plan.request.settings,
            recorder,
            compilation,
        )
        self._round, self._longest = 0, 0.0
        self._last_step = time.monotonic()
        self._deadline = plan.deadline - 0.2 * self._settings.timeout

    def after_step(self, hooks: OptimizerHooks) -> None:
        recorder, now = self._recorder, time.monotonic()
        if len(recorder.losses) > 1:
            self._longest = max(self._longest, now - self._last_step)
        self._last_step = now
        if recorder.keeps_tensors and not hooks.has_seen(self._settings.steps):
            return
        recorder.keeps_tensors = False
        if len(recorder.losses) >= recorder.spec.run_to and not self._any_rank_goes_on():
            finish()

    def _wants_more(self) -> bool:
        if self._compilation.is_settled():
            return False
        if time.time() + 2 * self._longest < self._deadline:
            return True
        recorder, state = self._recorder, replace(self._compilation.state, out_of_time=True)
        recorder.store.put("compilation", own_rank(), len(recorder.losses), state)
        return False

    def _any_rank_goes_on(self) -> bool:
        """Through files, since a collective of ours could meet one of the script's."""
        if not self._recorder.spec.until_settled:
            return False
        store, self._round = self._recorder.store, self._round + 1
        store.put("vote", own_rank(), self._round, self._wants_more())
        while True:
            ranks = range(own_world_size())
            votes = [store.get("vote", rank, [self._round]) for rank in ranks]
            ended = [store.get("vote", rank, [0]) is not None for rank in ranks]
            if any(votes) or all(v is not None or e for v, e in zip(votes, ended, strict=True)):
                return any(votes)
            time.sleep(0.005)

    def end_at_join(self) -> None:
        """A rank that runs out of batches under `Join` is done, but serves its peers."""
        leave = Join.__exit__

        def __exit__(join: Join, kind: Any, *details: Any) -> None:
            if kind or not self._recorder.losses or not vars(join).get("_enable"):
                return leave(join, kind, *details)
            self.script_ended()
            count_as_finished()
            leave(join, kind, *details)
            finish()

        Join.__exit__ = __exit__  # type: ignore[method-assign]

    def script_ended(self) -> None:
        self._recorder.store.put("vote", own_rank(), 0, False)
