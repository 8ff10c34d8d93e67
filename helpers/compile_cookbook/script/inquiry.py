"""Which runs a script needs, and the evidence that they give. A script that agrees needs two."""

from dataclasses import dataclass, field, replace
from functools import partial

from ..core.recording import Recording
from ..core.results import Comparison, Note, Obstacle, Remark
from ..judge import runs as judge
from ..judge.allowance import Precision, against_control, between_ranks
from ..judge.compare import has_signal
from ..judge.decide import Evidence, first_finding
from ..judge.replicas import Steps, compare_replicas
from .replicas import Exceptions, find_exceptions
from .runs import Runs

_GROSS = 0.3  # No kink in an activation explains an error past this.


@dataclass(frozen=True)
class Findings:
    evidence: Evidence
    notes: list[Remark] = field(default_factory=list)
    same_forward: bool = False  # At the first finding.


@dataclass(frozen=True)
class _Parity:
    """The subject beside the control."""

    rows: list[Comparison] = field(default_factory=list)
    obstacle: Remark | None = None
    notes: list[Remark] = field(default_factory=list)
    same_forward: bool = False


def investigate(runs: Runs) -> Findings:
    found = _attempt(runs, dropout=True)
    if (obstacle := found.evidence.obstacle) and obstacle.kind is Obstacle.OTHER_RANDOM_NUMBERS:
        found = _attempt(runs, dropout=False)
        return replace(found, notes=[*found.notes, Remark(Note.DROPOUT_OFF)])
    return found


def _attempt(runs: Runs, *, dropout: bool) -> Findings:
    control = runs.control(dropout=dropout)
    if control.timed_out:
        return Findings(Evidence(Recording(), control))
    subject = runs.following("as written", compiled=True)
    if not subject.failures:
        return _compare(runs, subject, control)
    again = None if control.failures else runs.following("without compile again")
    once = Remark(Obstacle.RUNS_ONLY_ONCE, failure=subject.failures[0])
    return Findings(Evidence(subject, control, obstacle=once if again and again.failures else None))


def _compare(runs: Runs, subject: Recording, control: Recording) -> Findings:
    aligned = judge.align(subject, control)
    evidence = Evidence(subject, control, steps=[aligned.steps] * len(control.ranks))
    if control.failures:
        return Findings(evidence)
    notes = [aligned.remark] if aligned.remark and isinstance(aligned.remark.kind, Note) else []
    obstacle = None if notes else aligned.remark
    if not aligned.steps:
        return Findings(replace(evidence, obstacle=obstacle))
    have, want = subject.steps[: aligned.steps], control.steps[: aligned.steps]
    if len(control.ranks) > 1 and not all(facts.group_size for facts in control.ranks):
        replicas, control_replicas = [], []
        obstacle = Remark(Obstacle.NO_PROCESS_GROUP, size=len(control.ranks))
    else:
        precision = between_ranks(have)
        exceptions = find_exceptions(runs, want, precision)
        replicas, control_replicas = (
            _replicas(run, want, exceptions, precision) for run in (have, want)
        )
        obstacle = exceptions.obstacle or obstacle
    wrong_anyway = bool(first_finding(replicas) and first_finding(control_replicas))
    parity = _parity(runs, have, want, wrong_anyway)
    evidence = replace(
        evidence,
        comparisons=parity.rows + replicas,
        control_comparisons=control_replicas,
        obstacle=parity.obstacle or obstacle,
    )
    return Findings(evidence, notes + parity.notes, parity.same_forward)


def _replicas(
    steps: Steps, control: Steps, exceptions: Exceptions, precision: Precision
) -> list[Comparison]:
    compare = partial(
        compare_replicas,
        unclear=exceptions.unclear,
        reduced_later=exceptions.reduced_later,
        followed=control,
    )
    return [row for end in range(len(steps)) for row in compare(steps[: end + 1], precision)]


def _parity(runs: Runs, subject: Steps, control: Steps, wrong_anyway: bool) -> _Parity:
    precision = against_control(subject)
    if name := judge.first_unequal_start(subject, control, precision):
        return _Parity(obstacle=Remark(Obstacle.UNEQUAL_START, name=name))
    rows = judge.compare_runs(subject, control, precision)
    if first_finding(rows) and wrong_anyway:
        return _Parity()
    if first_finding(rows) and any(step.conditions.low_precision for step in subject[-1]):
        perturbed = runs.following("finding what bf16 reaches", low_precision_noise=True)
        if len(perturbed.steps) < len(control):
            return _Parity(obstacle=Remark(Obstacle.NOT_REPEATABLE, row=None))
        precision = replace(
            precision, low_names=judge.low_precision_names(perturbed.steps, control, precision)
        )
        rows = judge.compare_runs(subject, control, precision)
    if first_finding(rows):
        return _explain(
            _rule_out_chance(runs, subject, control, precision), subject, control, precision
        )
    return _Parity(rows, None if any(map(has_signal, control)) else Remark(Obstacle.NO_GRADIENTS))


def _rule_out_chance(runs: Runs, subject: Steps, control: Steps, precision: Precision) -> _Parity:
    """Before compile is blamed: does the script repeat itself, and what does rounding do to it?"""
    rounded = [runs.following("without compile again").steps]
    differs = first_finding(judge.compare_runs(rounded[0], control, precision))
    if differs or len(rounded[0]) < len(control):
        return _Parity(obstacle=Remark(Obstacle.NOT_REPEATABLE, row=differs))
    for sign in (1, -1):
        rounded.append(runs.following("with other rounding", rounding_noise=sign).steps)
        rows = judge.compare_runs(subject, control, precision, rounded)
        if not (culprit := first_finding(rows)):
            return _Parity(rows, notes=[Remark(Note.WIDER_ALLOWANCE, steps=[])])
        if any(row.problem or row.error > _GROSS for row in rows if row.step == culprit.step):
            break
    return _Parity(rows)


def _explain(parity: _Parity, subject: Steps, control: Steps, precision: Precision) -> _Parity:
    """Runs that differ from the forward pass on may only have drawn other random numbers."""
    if not (culprit := first_finding(parity.rows)):
        return parity
    have, want = subject[culprit.step - 1], control[culprit.step - 1]
    if judge.same_forward(have, want, precision):
        return replace(parity, same_forward=True)
    if judge.may_draw_other_numbers(have, want):
        return _Parity(obstacle=Remark(Obstacle.OTHER_RANDOM_NUMBERS))
    return parity
