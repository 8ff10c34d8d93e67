"""These changes make a run that can be compared with one that has other ranks or batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...core.spec import RankChange, StorePlace
from ...core.training import Rounds
from ...launch.in_rank.worker import own_rank
from ..by_name.dealing import Dealing

if TYPE_CHECKING:
    from ..rank import Rank


@dataclass(frozen=True)
class Source:
    """The run whose weights and gradients another run takes."""

    store: StorePlace
    world_size: int


@dataclass(frozen=True)
class RecordByName(RankChange):
    """Record the first `steps` optimizer steps in a form that does not depend on the sharding."""

    steps: int
    rounds: Rounds | None = None
    frozen: bool = False  # No update is applied, and clipping differs from round to round.
    keeps_steps: int = 0  # This many steps are also stored in full, for another run to take.
    source: Source | None = None  # After each step, the run takes that other run's weights.

    def apply(self, rank: Rank) -> None:
        from ..by_name import freezing
        from ..by_name.recording import NamedRecorder
        from ..by_name.taking import OtherRun

        NamedRecorder(
            rank,
            frozen=self.frozen,
            keeps_steps=self.keeps_steps,
            source=OtherRun(self.source.store.open(), self.source.world_size)
            if self.source
            else None,
            first_pass=lambda: self.rounds.passes[own_rank()][0] if self.rounds else None,
        )
        rank.has_enough_steps = lambda: len(rank.recorder.losses) >= self.steps
        if self.frozen:
            freezing.stop_updates()
        if self.frozen and self.rounds:
            freezing.vary_clipping(rank, self.rounds)


@dataclass(frozen=True)
class HoldChance(RankChange):
    """In an eager run, give every sample the same random numbers, and record the samples."""

    rounds: Rounds | None
    dealing: Dealing | None = None  # The run trains on another run's samples, divided anew.

    def apply(self, rank: Rank) -> None:
        from ..by_name import chance
        from ..by_name.operations import OperationWatcher
        from ..by_name.samples import Samples

        chance.turn_off_dropout_and_batch_statistics(rank)
        watcher = OperationWatcher(rank)
        if self.rounds:
            samples = Samples(rank.store, rank.passes, self.rounds, self.dealing)
            samples.on_batch.append(watcher.begin_batch)
        watcher.__enter__()
