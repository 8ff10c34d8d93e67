"""Which runs a script needs, and the evidence that they give. A script that agrees needs two."""

from dataclasses import dataclass, field, replace
from functools import partial

from ..core.recording import Recording
from ..core.results import Comparison, Note, Obstacle, Remark
from ..diagnose.faults import Fault
from ..judge import runs as judge
from ..judge.allowance import Precision, against_control, between_ranks, coarsest_rounding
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
    fault: Fault | None = None  # If a second opinion has shown it.


@dataclass(frozen=True)
class _Parity:
    """The subject beside the control."""

    rows: list[Comparison] = field(default_factory=list)
    obstacle: Remark | None = None
    notes: list[Remark] = field(default_factory=list)
    same_forward: bool = False


def investigate(runs: Runs) -> Findings:
    found = _attempt(runs)
    if (obstacle := found.evidence.obstacle) and obstacle.kind is Obstacle.OTHER_RANDOM_NUMBERS:
        found = _attempt(runs, dropout=False, fallback_random="always")
        return replace(found, notes=[*found.notes, Remark(Note.DROPOUT_OFF)])
    return found


def _attempt(runs: Runs, **changes: object) -> Findings:
    control = runs.control(**changes)
    if control.timed_out:
        return Findings(Evidence(Recording(), control))
    subject = runs.as_written()
    if control.failures and not subject.failures and changes.get("audit", True):
        found = _attempt(runs, **changes, audit=False)  # Its hooks are the only other difference.
        cured = found.evidence.control and not found.evidence.control.failures
        return replace(found, notes=found.notes + [Remark(Note.NOT_AUDITED)] * bool(cured))
    if not subject.failures:
        return compare(runs, subject, control)
    if control.failures:
        return Findings(Evidence(subject, control))
    failed_at = 1 + max(len(facts.losses) for facts in subject.ranks)
    again = runs.following("without compile again", run_to=failed_at)
    if again.failures and len(again.steps) < len(control.steps):
        once = Remark(Obstacle.RUNS_ONLY_ONCE, failure=subject.failures[0])
        return Findings(Evidence(subject, control, obstacle=once))
    if subject.timed_out and again.timed_out and len(subject.steps) == len(control.steps):
        found = compare(runs, replace(subject, failures=[], timed_out=False), control)
        return replace(found, notes=[*found.notes, Remark(Note.WATCH_CUT_SHORT, step=failed_at)])
    # It may have failed in a step that only a run that was still recompiling had reached.
    return Findings(Evidence(subject, replace(control, failures=again.failures)))


def _unjudgeable(subject: Recording, control: Recording) -> Remark | None:
    if names := next((audit.uninitialised for audit in control.audits if audit.uninitialised), ()):
        return Remark(Obstacle.UNINITIALISED, names=names)
    for facts, compilation in zip(subject.ranks, subject.compilations, strict=True):
        last = facts.recompiles[-1] if facts.recompiles else None
        if compilation.out_of_time and last and last.step >= len(facts.losses) - 1:
            return Remark(Obstacle.STILL_RECOMPILING, recompile=last)
    return None


def compare(runs: Runs, subject: Recording, control: Recording) -> Findings:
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
        exceptions = find_exceptions(runs, want, control.audits, precision)
        notes += filter(None, [exceptions.note])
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
        obstacle=_unjudgeable(subject, control) or parity.obstacle or obstacle,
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
        seeds = [[step.conditions.seed for step in run[0]] for run in (subject, control)]
        other_seed = seeds[0] != seeds[1]
        return _Parity(obstacle=Remark(Obstacle.UNEQUAL_START, name=name, other_seed=other_seed))
    calibration: list[Steps] = []
    rows = judge.compare_runs(subject, control, precision)
    if first_finding(rows) and wrong_anyway:
        return _Parity()
    if first_finding(rows) and coarsest_rounding(subject):
        perturbed = runs.following("calibrating low precision", low_precision_noise=True)
        if len(perturbed.steps) < len(control):
            return _Parity(obstacle=Remark(Obstacle.NOT_REPEATABLE, row=None))
        precision = replace(
            precision, low_names=judge.low_precision_names(perturbed.steps, control, precision)
        )
        calibration.append(perturbed.steps)
        rows = judge.compare_runs(subject, control, precision, calibration)
    if first_finding(rows):
        parity = _rule_out_chance(runs, subject, control, precision, calibration)
        return _explain(parity, subject, control, precision)
    return _Parity(rows, None if any(map(has_signal, control)) else Remark(Obstacle.NO_GRADIENTS))


def _rule_out_chance(
    runs: Runs, subject: Steps, control: Steps, precision: Precision, calibration: list[Steps]
) -> _Parity:
    """Before compile is blamed: does the script repeat itself, and what does rounding do to it?"""
    rounded = [runs.following("without compile again").steps]
    differs = first_finding(judge.compare_runs(rounded[0], control, precision, calibration))
    if differs or len(rounded[0]) < len(control):
        return _Parity(obstacle=Remark(Obstacle.NOT_REPEATABLE, row=differs))
    for sign in (1, -1):
        rounded.append(runs.following("with other rounding", rounding_noise=sign).steps)
        rows = judge.compare_runs(subject, control, precision, calibration + rounded)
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
