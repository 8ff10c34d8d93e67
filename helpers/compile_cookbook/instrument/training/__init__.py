"""This package watches how a script uses its loaders and its optimizers."""

from ...core.system.paths import current_line
from ...core.training import Training
from ...launch.in_rank.worker import own_rank
from ..optimizers import Optimizers
from ..passes import Passes
from ..recorder import OpenStep, Recorder
from .clearing import NeverCleared
from .loaders import LoaderWatcher
from .rounding import RoundingWatcher
from .ties import Ties


def watch_loaders(recorder: Recorder, passes: Passes) -> None:
    loaders = LoaderWatcher(recorder, passes)

    def end_step(number: int, step: OpenStep, activity: object) -> None:
        recorder.store.put("training", own_rank(), 0, Training(loaders.end_step()))

    recorder.on_end.append(end_step)


class TrainingWatcher:
    def __init__(self, recorder: Recorder, passes: Passes, optimizers: Optimizers) -> None:
        self._recorder, self._optimizers = recorder, optimizers
        self._loaders, self._ties = LoaderWatcher(recorder, passes), Ties()
        self._clearing, self._rounding = (
            NeverCleared(recorder),
            RoundingWatcher(recorder, optimizers),
        )
        self._rates: list[dict[str, float]] = []
        self._schedulers: list[dict[str, float]] = []
        recorder.on_end.append(self._end_step)

    def _end_step(self, number: int, step: OpenStep, activity: object) -> None:
        trains = bool(step.with_gradient) and step.follows_backward
        self._rates.append(self._optimizers.rates(step) if trains else {})
        self._schedulers.append(self._optimizers.scheduler_counters())
        training = Training(
            passes=self._loaders.end_step(),
            rates=tuple(self._rates),
            schedulers=tuple(self._schedulers),
            step_line=current_line(),
            untied=self._ties.broken(step),
            never_cleared=self._clearing.names(),
            swallowed=self._rounding.state(),
        )
        self._recorder.store.put("training", own_rank(), 0, training)
