"""The verdict, from plain data. Nothing here knows a framework, a tensor or a sentence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import get_args

from ..core.errors import ObserverError
from ..core.recording import Recording
from ..core.results import Comparison, Failure, Kind, Obstacle, Remark, Verdict

_KINDS = get_args(Kind)


@dataclass(frozen=True)
class Evidence:
    subject: Recording  # Empty if it was not started, because the control hung.
    control: Recording | None = None  # None if the verdict does not need one.
    comparisons: Sequence[Comparison] = ()
    control_comparisons: Sequence[Comparison] = ()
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
    subject, control = evidence.subject, evidence.control
    for failure in [*subject.failures[:1], *(control.failures[:1] if control else [])]:
        if failure.exception == ObserverError.__name__:
            return Decision(
                "inconclusive", obstacle=Remark(Obstacle.OBSERVER_FAILED, failure=failure)
            )
    if evidence.obstacle and evidence.obstacle.kind is Obstacle.RUNS_ONLY_ONCE:
        return Decision("inconclusive", obstacle=evidence.obstacle)
    if control and control.timed_out and not subject.ranks:
        return Decision("timeout", True, failures=control.failures)
    if subject.timed_out:
        return Decision(
            "timeout",
            False if control and not control.failures else None,
            failures=subject.failures,
        )
    if subject.failures:
        return Decision(
            "error", bool(control.failures) if control else None, failures=subject.failures
        )
    if culprit := first_finding(evidence.comparisons):
        return Decision("mismatch", _wrong_without_compile(evidence, culprit), culprit)
    numbers_alone = (Obstacle.NO_GRADIENTS, Obstacle.UNINITIALISED)
    no_numbers = evidence.obstacle and evidence.obstacle.kind in numbers_alone
    if no_numbers and not (evidence.has_reference or subject.backends or _has_graphs(subject)):
        return Decision("not_compiled", eager_ranks=list(range(len(subject.ranks))))
    if obstacle := _obstacle(evidence):
        return Decision("inconclusive", obstacle=obstacle)
    if eager := [r for r, one in enumerate(subject.ranks) if one.gave_up or not one.compiled_share]:
        return Decision("not_compiled", eager_ranks=eager)
    return Decision("pass")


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
    if any(row.failed and row.step <= culprit.step for row in evidence.control_comparisons):
        return True
    return False if evidence.control and not _unsound(evidence.control, evidence.steps) else None


def _unsound(control: Recording, steps: Sequence[int]) -> Remark | None:
    if control.failures:
        return Remark(Obstacle.CONTROL_FAILED, failure=control.failures[0])
    if _has_graphs(control):
        return Remark(Obstacle.CONTROL_COMPILED)
    if any(len(facts.losses) < n for facts, n in zip(control.ranks, steps, strict=True)):
        return Remark(Obstacle.CONTROL_SHORT)
    return None


def _obstacle(evidence: Evidence) -> Remark | None:
    """Why the absence of a finding is not yet a pass."""
    rows, control = evidence.comparisons, evidence.control
    for rank, (facts, steps) in enumerate(zip(evidence.subject.ranks, evidence.steps, strict=True)):
        if len(facts.losses) < steps:
            return Remark(
                Obstacle.TOO_FEW_STEPS, rank=rank, recorded=len(facts.losses), steps=steps
            )
    if obstacle := evidence.obstacle or (control and _unsound(control, evidence.steps)):
        return obstacle
    compared = {(row.step, row.rank) for row in rows if row.kind == "gradient"}
    if not compared or len(compared) < sum(evidence.steps):
        return Remark(Obstacle.NO_GRADIENTS)
    if loose := next((row for row in rows if not row.judgeable), None):
        return Remark(Obstacle.SWAMPED, row=loose, has_reference=evidence.has_reference)
    return None
