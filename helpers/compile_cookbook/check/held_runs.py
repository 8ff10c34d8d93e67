"""The runs of a script in which no update is applied, and every sample gets the same randomness."""

from dataclasses import dataclass, replace
from functools import cached_property

from ..core.recording import Recording
from ..core.spec import RankChange, RunSpec
from ..core.training import Rounds
from ..instrument.by_name.dealing import Dealing
from ..instrument.changes.by_name import HoldChance, RecordByName
from ..judge.rounds import find_rounds
from .asking import Check

_STEPS_WITHOUT_A_LOADER = 3


@dataclass(frozen=True)
class HeldRuns:
    check: Check
    eager: Recording

    @cached_property
    def rounds(self) -> Rounds | None:
        return find_rounds(self.eager.training)

    @property
    def recording(self) -> RecordByName:
        steps = len(self.rounds.of_step) if self.rounds else _STEPS_WITHOUT_A_LOADER
        return RecordByName(min(steps, len(self.eager.steps)), self.rounds, frozen=True)

    def spec(self, label: str, dealing: Dealing | None = None, *changes: RankChange) -> RunSpec:
        """The job may hang when it is changed in these ways, so the run has a short time limit."""
        plain = replace(self.check.eager, label=label, changes=self.check.launch_changes)
        held = plain.changed(self.recording, HoldChance(self.rounds, dealing)).changed(*changes)
        return replace(held, seconds=30 + 4 * self.eager.seconds)

    @property
    def as_it_is(self) -> RunSpec:
        return self.spec("with randomness held equal")
