"""`Rank` holds the state of one rank that a `RankChange` can read and modify."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..core.by_name import Operations
from ..core.spec import RunSpec
from ..core.store import Store
from .optimizers import Optimizers
from .passes import Passes
from .recorder import Recorder


@dataclass
class Rank:
    spec: RunSpec
    store: Store
    followed: Store | None  # This holds the recordings of the run that `spec` follows.
    recorder_options: dict[str, Any] = field(default_factory=dict)
    # A process that the user's command starts may turn out not to be a rank. Call this when the
    # process begins its first step.
    is_rank: Callable[[], bool] = lambda: True

    # The changes in `spec` set the fields below.
    is_recorded: bool = True
    needs_process_group: bool = False
    runs_until_settled: bool = False
    runs_to_step: int = 0
    records_to_step: int = 0
    # If this is set, it alone decides when the rank has taken enough steps.
    has_enough_steps: Callable[[], bool] | None = None
    operations: Operations = field(default_factory=Operations)  # Those of the current step.

    @cached_property
    def recorder(self) -> Recorder:
        """The recorder is created on first use, because its hooks would slow a timed run."""
        options = self.recorder_options
        return Recorder(self.store, self.followed, compiled=self.spec.compiled, **options)

    @cached_property
    def passes(self) -> Passes:
        return Passes()

    @cached_property
    def optimizers(self) -> Optimizers:
        return Optimizers(self.recorder)

    def apply_changes(self) -> None:
        for change in self.spec.changes:
            change.apply(self)
