"""What a change to a run can reach, on one rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..core.spec import RunSpec
from ..core.store import Store
from .recorder import Recorder


@dataclass
class Rank:
    spec: RunSpec
    store: Store
    followed: Store | None  # The files of the run that `spec` follows.
    recorder_options: dict[str, Any] = field(default_factory=dict)
    # A process of a user's command may turn out not to be a rank. Ask as its first step begins.
    is_rank: Callable[[], bool] = lambda: True

    # The changes set these.
    is_recorded: bool = True
    needs_process_group: bool = False
    runs_until_settled: bool = False
    runs_to_step: int = 0

    @cached_property
    def recorder(self) -> Recorder:
        """It is made on first use, because a run that is timed must not have its hooks."""
        options = self.recorder_options
        return Recorder(self.store, self.followed, compiled=self.spec.compiled, **options)

    def apply_changes(self) -> None:
        for change in self.spec.changes:
            change.apply(self)
