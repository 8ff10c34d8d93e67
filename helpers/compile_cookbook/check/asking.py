"""What a question is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Protocol, Self

from ..core.formats.results import Cause, Comparison, Question, Remark
from ..core.recording import Recording
from ..core.spec import RankChange, RunSpec
from ..instrument.changes import FollowGradients, OnlyProcessGroups
from ..judge.compare import Steps
from ..judge.decide import Decision, Evidence, decide
from ..judge.tolerances import Precision
from .faults import Fault
from .runs import Runs


class CauseSearch(Enum):
    """How hard a failed check looks for its cause."""

    NONE = auto()
    KNOWN_FAULTS = auto()  # It names a fault that it recognises, and makes no further run.
    FURTHER_RUNS = auto()


@dataclass(frozen=True)
class Diagnosis:
    decision: Decision
    fault: Fault | None = None
    cause: Cause | None = None


@dataclass(frozen=True)
class Check:
    """A job, and how it is to be checked. One of its two main runs follows the other."""

    runs: Runs
    compiled: RunSpec
    eager: RunSpec
    baseline: Baseline
    steps: int
    timeout: float
    is_script: bool = False
    quick: bool = False
    divides_model: bool = False  # The job has tensor-parallel ranks or pipeline stages.
    is_tensor_parallel: bool = False
    resume_arguments: tuple[str, ...] = ()
    may_write_files: bool = False  # The sandbox may let a script's writes through.
    notes: tuple[Remark, ...] = ()  # These say why the runs are specified as they are.
    cause_search: CauseSearch = CauseSearch.FURTHER_RUNS
    # It can find that a failure comes from the machine or the sandbox, and not from the job.
    blame_surroundings: Callable[[Decision, Evidence], Diagnosis | None] = lambda *_: None

    @property
    def leader(self) -> RunSpec:
        return self.compiled.follows or self.compiled

    @property
    def launch_changes(self) -> tuple[RankChange, ...]:
        """The changes without which the job does not start correctly."""
        return tuple(one for one in self.eager.changes if isinstance(one, OnlyProcessGroups))

    def with_compiled(self, compiled: RunSpec) -> Self:
        eager = replace(self.eager, follows=compiled) if self.eager.follows else self.eager
        return replace(self, compiled=compiled, eager=eager)

    def with_eager(self, eager: RunSpec) -> Self:
        compiled = replace(self.compiled, follows=eager) if self.compiled.follows else self.compiled
        return replace(self, compiled=compiled, eager=eager)

    def eager_again(self, label: str, *changes: RankChange) -> RunSpec:
        """Another eager run, which takes each step from the same weights as the main runs."""
        follows_gradients = [FollowGradients()] if self.compiled.get(FollowGradients) else []
        return _again(self.eager, label, self.leader).changed(*follows_gradients, *changes)

    def compiled_again(self, label: str, *changes: RankChange) -> RunSpec:
        """Another compiled run, which takes each step from the same weights as the main runs."""
        return _again(self.compiled, label, self.leader).changed(*changes)


def _again(spec: RunSpec, label: str, leader: RunSpec) -> RunSpec:
    kept = tuple(change for change in spec.changes if not change.only_in_main_run)
    return replace(spec, label=label, follows=leader, changes=kept)


@dataclass(frozen=True)
class Pair:
    """The recordings of a check's main runs."""

    check: Check  # It has the specifications that were really used.
    compiled: Recording  # Empty if it was not started, because the eager run hung.
    eager: Recording | None  # None if the baseline does not need it.
    steps: Sequence[int] = ()  # How many steps of each rank are compared. Empty if none can be.
    obstacle: Remark | None = None
    notes: Sequence[Remark] = ()
    # If this is not 0, the steps after this many are left out where they cannot be judged.
    first_steps: int = 0


@dataclass(frozen=True)
class Answer:
    question: Question
    covered: str = ""  # What was looked at. It is shown if nothing is wrong.
    skipped: str = ""  # Why the question was not asked.
    failure: str = ""  # What is wrong, if that is not one of the comparisons.
    comparisons: Sequence[Comparison] = ()
    eager_comparisons: Sequence[Comparison] = ()  # The same comparisons, of the eager run.
    nudged_comparisons: Sequence[Comparison] = ()  # Those of the runs from nudged weights.
    obstacle: Remark | None = None  # Why there is no answer.
    notes: Sequence[Remark] = ()
    warnings: Sequence[Remark] = ()
    same_forward: bool = False  # The losses of the two runs agree at the first wrong step.
    fault: Fault | None = None  # A known fault that a further run has already confirmed.


@dataclass(frozen=True)
class Compared:
    """The answers to the two questions about a run's numbers."""

    pair: Pair
    numbers: Answer
    replicas: Answer

    @cached_property
    def evidence(self) -> Evidence:
        pair, numbers, replicas = self.pair, self.numbers, self.replicas
        return Evidence(
            pair.compiled,
            pair.eager,
            comparisons=[*numbers.comparisons, *replicas.comparisons],
            eager_comparisons=[*numbers.eager_comparisons, *replicas.eager_comparisons],
            steps=pair.steps,
            obstacle=numbers.obstacle or replicas.obstacle or pair.obstacle,
            has_reference=numbers.question is Question.MATCHES_ONE_PROCESS,
        )

    @cached_property
    def decision(self) -> Decision:
        return decide(self.evidence)

    @property
    def trains_as_written(self) -> bool:
        """Whether the job is sound enough for further runs to say more about it."""
        return self.decision.verdict in ("pass", "not_compiled")


@dataclass(frozen=True)
class ReplicaRules:
    """What a baseline knows about which tensors should be equal on which ranks."""

    precisions: Sequence[Precision] = ()  # One for each step. Empty if no step can be compared.
    unclear: Collection[str] = ()  # These may be shards that the job cuts by hand.
    reduced_later: Collection[str] = ()  # These gradients are averaged inside the optimizer.
    gradients_from: Steps = field(default_factory=list)  # The run that the optimizers followed.
    obstacle: Remark | None = None
    note: Remark | None = None


class Baseline(Protocol):
    def record(self, check: Check) -> Pair:
        """Make the main runs. If one of them fails, find out whether the other does too."""

    def pair(self, check: Check) -> Pair:
        """Make only the runs that are needed to tell whether `check.compiled` is right."""

    def replica_rules(self, pair: Pair) -> ReplicaRules: ...

    def compare(self, pair: Pair, *, wrong_anyway: bool) -> Answer:
        """With `wrong_anyway`, the replicas differ in both runs, and no further run is worth it."""


def stopped_early(question: Question) -> Answer:
    return Answer(question, skipped="The job did not get far enough.")
