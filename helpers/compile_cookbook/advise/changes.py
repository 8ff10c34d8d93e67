"""These changes to a run are made only by `advise`. The others are in instrument/changes/."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.placements import Placement
from ..core.spec import RankChange

if TYPE_CHECKING:
    from ..instrument.rank import Rank


@dataclass(frozen=True)
class FindCompileSites(RankChange):
    """Note the lines of the script at which a call to compile could be added."""

    only_in_main_run = True

    def apply(self, rank: Rank) -> None:
        from .finder import SiteFinder

        SiteFinder(rank.recorder)


@dataclass(frozen=True)
class CompileAt(RankChange):
    """Run the script as if the placement's lines had been added to it."""

    placement: Placement

    def apply(self, rank: Rank) -> None:
        from .apply import apply_placement

        apply_placement(self.placement)


@dataclass(frozen=True)
class OwnCache(RankChange):
    """Use a compile cache that starts empty. Runs with the same `number` share one cache."""

    number: int

    def apply(self, rank: Rank) -> None:
        cache = rank.store.scratch / f"cache{self.number}"
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": f"{cache}/triton"}


@dataclass(frozen=True)
class TimeSteps(RankChange):
    """Record no tensors, and time `rounds` pairs of one compiled step and one eager step."""

    rounds: int

    def apply(self, rank: Rank) -> None:
        from .timed_run import TimedRun

        rank.is_recorded = False
        TimedRun(rank, self.rounds)
