"""Deciding the verdict from plain data. This module handles no framework, tensor or wording."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import get_args

from ..core.errors import ObserverError
from ..core.formats.results import Comparison, Failure, Kind, Obstacle, Remark, Verdict
from ..core.recording import Recording

_KINDS = get_args(Kind)


@dataclass(frozen=True)
class Evidence:
    compiled_run: Recording  # It is empty if it was never started because the eager run hung.
    eager_run: Recording | None = None  # None if the verdict does not need one.
    comparisons: Sequence[Comparison] = ()
    eager_comparisons: Sequence[Comparison] = ()
    steps: Sequence[int] = ()  # How many each rank should have recorded.
    obstacle: Remark | None = None
    # The compiled run was compared with one process, and not with the eager run.
    has_reference: bool = False


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    without_compile_too: bool | None = None
    culprit: Comparison | None = None  # For `mismatch`, the first comparison that failed.
    failures: Sequence[Failure] = ()  # For `error` and `timeout`, how the ranks failed.
    obstacle: Remark | None = None  # For `inconclusive`, what prevented a verdict.
    # For `not_compiled`, the ranks that ran eagerly.
    eager_ranks: list[int] = field(default_factory=list)


def decide(evidence: Evidence) -> Decision:
    """Return the verdict. The conditions are tested in order, and the first that holds decides."""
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
    numerical_obstacles = (Obstacle.NO_GRADIENTS, Obstacle.UNINITIALISED)
    cannot_compare_numbers = evidence.obstacle and evidence.obstacle.kind in numerical_obstacles
    if cannot_compare_numbers and not (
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
    """Return the earliest failure: by step, then in the order a step computes, then by rank."""
    failed = (row for row in comparisons if row.failed)
    return min(failed, key=lambda row: (row.step, _KINDS.index(row.kind), row.rank), default=None)


def first_unjudgeable(comparisons: Iterable[Comparison]) -> Comparison | None:
    """Return the first comparison that a pass needs, and that rounding has made useless."""
    return next((row for row in comparisons if not (row.judgeable or row.is_supplementary)), None)


def worst_by_step(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """For each step and kind, return the comparison that used the most of its tolerance."""
    worst: dict[tuple[int, int], Comparison] = {}
    for row in (
        row for row in comparisons if row.judgeable or row.failed or not row.is_supplementary
    ):
        key = (row.step, _KINDS.index(row.kind))
        if key not in worst or row.ratio > worst[key].ratio:
            worst[key] = row
    return [worst[key] for key in sorted(worst)]


def _wrong_without_compile(evidence: Evidence, culprit: Comparison) -> bool | None:
    """Return whether the eager run had also gone wrong by that step, or None if that is unknown."""
    if any(row.failed and row.step <= culprit.step for row in evidence.eager_comparisons):
        return True
    if evidence.eager_run and not _eager_run_obstacle(evidence.eager_run, evidence.steps):
        return False
    return None


def _eager_run_obstacle(eager_run: Recording, steps: Sequence[int]) -> Remark | None:
    """Say why the eager run cannot serve as a baseline, or return None if it can."""
    if eager_run.failures:
        return Remark(Obstacle.EAGER_FAILED, failure=eager_run.failures[0])
    if _has_graphs(eager_run):
        return Remark(Obstacle.EAGER_RUN_COMPILED)
    if any(len(facts.losses) < n for facts, n in zip(eager_run.ranks, steps, strict=True)):
        return Remark(Obstacle.EAGER_RUN_SHORT)
    return None


def _obstacle(evidence: Evidence) -> Remark | None:
    """Say why the check cannot pass although no comparison failed, or return None if it can."""
    rows, eager_run = evidence.comparisons, evidence.eager_run
    for rank, (facts, steps) in enumerate(
        zip(evidence.compiled_run.ranks, evidence.steps, strict=True)
    ):
        if len(facts.losses) < steps:
            return Remark(
                Obstacle.TOO_FEW_STEPS, rank=rank, recorded=len(facts.losses), steps=steps
            )
    if obstacle := evidence.obstacle or (
        eager_run and _eager_run_obstacle(eager_run, evidence.steps)
    ):
        return obstacle
    compared = {(row.step, row.rank) for row in rows if row.kind == "gradient"}
    if not compared or len(compared) < sum(evidence.steps):
        return Remark(Obstacle.NO_GRADIENTS)
    if unjudgeable := first_unjudgeable(rows):
        return Remark(Obstacle.SWAMPED, row=unjudgeable, has_reference=evidence.has_reference)
    return None
