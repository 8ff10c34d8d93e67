"""These changes to a run are made only by `advise`. The others are in instrument/changes/."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.spec import RankChange

if TYPE_CHECKING:
    from ..instrument.rank import Rank


@dataclass(frozen=True)
class FindCompileSites(RankChange):
    """Note the lines of the script that a patch could change."""

    only_in_main_run = True

    def apply(self, rank: Rank) -> None:
        from .finder import SiteFinder

        SiteFinder(rank.recorder)


@dataclass(frozen=True)
class UseBackend(RankChange):
    """Make every call of torch.compile use this backend, whichever one the script names."""

    name: str

    def apply(self, rank: Rank) -> None:
        os.environ["TORCH_BISECT_BACKEND"] = self.name


@dataclass(frozen=True)
class OwnCache(RankChange):
    """Use a compile cache that starts empty. Runs with the same `name` share one cache."""

    name: str

    def apply(self, rank: Rank) -> None:
        cache = rank.store.scratch / f"cache-{self.name}"
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": f"{cache}/triton"}


@dataclass(frozen=True)
class TimeSteps(RankChange):
    """Record no tensors, and time this many steps. With None, the ranks choose the number."""

    steps: int | None

    def apply(self, rank: Rank) -> None:
        from .timed_run import TimedRun

        rank.is_recorded = False
        TimedRun(rank, self.steps)
