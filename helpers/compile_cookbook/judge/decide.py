"""The verdict, from plain data. Nothing here knows a framework, a tensor or a sentence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import get_args

from ..core.errors import ObserverError
from ..core.formats.results import Comparison, Failure, Kind, Obstacle, Remark, Verdict
from ..core.recording import Recording

_KINDS = get_args(Kind)


@dataclass(frozen=True)
class Evidence:
    compiled_run: Recording  # Empty if it was not started, because the control hung.
    eager_run: Recording | None = None  # None if the verdict does not need one.
    comparisons: Sequence[Comparison] = ()
    eager_comparisons: Sequence[Comparison] = ()
    steps: Sequence[int] = ()  # How many each rank should have recorded.
    obstacle: Remark | None = None
    has_reference: bool = False  # The subject was compared with one process, not with the control.


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    without_compile_too: bool | None = None
    culprit: Comparison | None = None  # Of a mismatch.
    failures: Sequence[Failure] = ()  # Of an error or a timeout.
    obstacle: Remark | None = None  # Of an inconclusive check.
    eager_ranks: list[int] = field(default_factory=list)  # Of not_compiled.


def decide(evidence: Evidence) -> Decision:
    compiled_run, eager_run = evidence.compiled_run, evidence.eager_run
    for failure in [*compiled_run.failures[:1], *(eager_run.failures[:1] if eager_run else [])]:
        if failure.exception == ObserverError.__name__:
            return Decision(
                "inconclusive", obstacle=Remark(Obstacle.OBSERVER_FAILED, failure=failure)
            )
    if evidence.obstacle and evidence.obstacle.kind is Obstacle.RUNS_ONLY_ONCE:
        return Decision("inconclusive", obstacle=evidence.obstacle)
    if eager_run and eager_run.timed_out and not compiled_run.ranks:
        return Decision("timeout", True, failures=eager_run.failures)
    if compiled_run.timed_out:
        return Decision(
            "timeout",
            False if eager_run and not eager_run.failures else None,
            failures=compiled_run.failures,
        )
    if compiled_run.failures:
        return Decision(
            "error", bool(eager_run.failures) if eager_run else None, failures=compiled_run.failures
        )
    if culprit := first_finding(evidence.comparisons):
        return Decision("mismatch", _wrong_without_compile(evidence, culprit), culprit)
    numbers_alone = (Obstacle.NO_GRADIENTS, Obstacle.UNINITIALISED)
    no_numbers = evidence.obstacle and evidence.obstacle.kind in numbers_alone
    if no_numbers and not (
        evidence.has_reference or compiled_run.backends or _has_graphs(compiled_run)
    ):
        return Decision("not_compiled", eager_ranks=list(range(len(compiled_run.ranks))))
    if obstacle := _obstacle(evidence):
        return Decision("inconclusive", obstacle=obstacle)
    if eager := ranks_without_compiled_code(compiled_run):
        return Decision("not_compiled", eager_ranks=eager)
    return Decision("pass")


def ranks_without_compiled_code(run: Recording) -> list[int]:
    return [rank for rank, one in enumerate(run.ranks) if one.gave_up or not one.compiled_share]


def _has_graphs(run: Recording) -> bool:
    return any(facts.graphs for facts in run.ranks)


def first_finding(comparisons: Iterable[Comparison]) -> Comparison | None:
    """The earliest failure: by step, then in the order a step computes, then by rank."""
    failed = (row for row in comparisons if row.failed)
    return min(failed, key=lambda row: (row.step, _KINDS.index(row.kind), row.rank), default=None)


def worst_by_step(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """For each step and kind, the comparison that used the most of its allowance."""
    worst: dict[tuple[int, int], Comparison] = {}
    for row in comparisons:
        key = (row.step, _KINDS.index(row.kind))
        if key not in worst or row.ratio > worst[key].ratio:
            worst[key] = row
    return [worst[key] for key in sorted(worst)]


def _wrong_without_compile(evidence: Evidence, culprit: Comparison) -> bool | None:
    if any(row.failed and row.step <= culprit.step for row in evidence.eager_comparisons):
        return True
    return (
        False if evidence.eager_run and not _unsound(evidence.eager_run, evidence.steps) else None
    )


def _unsound(eager_run: Recording, steps: Sequence[int]) -> Remark | None:
    if eager_run.failures:
        return Remark(Obstacle.EAGER_FAILED, failure=eager_run.failures[0])
    if _has_graphs(eager_run):
        return Remark(Obstacle.EAGER_RUN_COMPILED)
    if any(len(facts.losses) < n for facts, n in zip(eager_run.ranks, steps, strict=True)):
        return Remark(Obstacle.EAGER_RUN_SHORT)
    return None


def _obstacle(evidence: Evidence) -> Remark | None:
    """Why the absence of a finding is not yet a pass."""
    rows, eager_run = evidence.comparisons, evidence.eager_run
    for rank, (facts, steps) in enumerate(
        zip(evidence.compiled_run.ranks, evidence.steps, strict=True)
    ):
        if len(facts.losses) < steps:
            return Remark(
                Obstacle.TOO_FEW_STEPS, rank=rank, recorded=len(facts.losses), steps=steps
            )
    if obstacle := evidence.obstacle or (eager_run and _unsound(eager_run, evidence.steps)):
        return obstacle
    compared = {(row.step, row.rank) for row in rows if row.kind == "gradient"}
    if not compared or len(compared) < sum(evidence.steps):
        return Remark(Obstacle.NO_GRADIENTS)
    if loose := next((row for row in rows if not row.judgeable), None):
        return Remark(Obstacle.SWAMPED, row=loose, has_reference=evidence.has_reference)
    return None
