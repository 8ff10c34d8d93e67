"""The specification of one run of a job."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

if TYPE_CHECKING:
    from ..instrument.rank import Rank
    from .store import Store


@dataclass(frozen=True)
class RankChange:
    """One way in which the ranks of a run differ from a plain launch. See instrument/changes/."""

    # A check repeats its two main runs with small changes. If this is true, those repetitions leave
    # this change out.
    only_in_main_run: ClassVar[bool] = False

    def apply(self, rank: Rank) -> None:
        """Each rank calls this before the job's own code starts."""
        raise NotImplementedError


@dataclass(frozen=True)
class StorePlace:
    """Where another run's records are.

    A change holds this in place of the `Store`. A new interpreter reads its changes before the
    script starts, and must not import torch before the script has set its environment variables.
    """

    scratch: Path
    name: str

    def open(self) -> Store:
        from .store import Store

        return Store(self.scratch, self.name)


Change = TypeVar("Change", bound=RankChange)


@dataclass(frozen=True)
class RunSpec:
    """How to launch one run. A check launches equal specifications only once."""

    label: str = field(compare=False)  # What progress lines and log files call the run.
    compiled: bool
    world_size: int | None  # None if the job starts its own ranks.
    # After each step, the ranks take on the weights that they had in that other run. Both runs
    # then start every step from equal weights, so rounding errors cannot grow.
    follows: RunSpec | None = None
    changes: tuple[RankChange, ...] = ()
    new_interpreters: bool = False  # Otherwise the ranks are forked, wherever that is safe.
    variables: tuple[tuple[str, str], ...] = ()  # These are set before a rank imports torch.
    repetition: int = 0  # Set this to make an otherwise equal run a second time.
    arguments: tuple[str, ...] = ()  # These are added to a script's own.
    # The run starts with the files that this other run wrote, which must have `keeps_files` set.
    files_from: RunSpec | None = None
    keeps_files: bool = False
    # In its sandbox, the run finds these contents in place of the user's files with these paths.
    patched_files: tuple[tuple[str, bytes], ...] = ()
    # A run that the job may not survive, such as one with fewer ranks, gets a shorter time limit.
    seconds: float | None = field(default=None, compare=False)

    def get(self, kind: type[Change]) -> Change | None:
        return next((change for change in self.changes if isinstance(change, kind)), None)

    def without(self, *kinds: type[RankChange]) -> Self:
        return replace(self, changes=tuple(c for c in self.changes if not isinstance(c, kinds)))

    def changed(self, *changes: RankChange) -> Self:
        """Add `changes`. Each takes the place of an earlier change of its own kind."""
        kept = self.without(*map(type, changes)).changes
        ordered = sorted((*kept, *changes), key=lambda change: type(change).__name__)
        return replace(self, changes=tuple(ordered))
