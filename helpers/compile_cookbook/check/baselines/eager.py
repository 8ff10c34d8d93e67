"""Comparing a job with itself in eager mode. A job that agrees at once needs only two runs."""

from dataclasses import replace

from ...core.formats.results import Note, Obstacle, Question, Remark
from ...core.recording import Recording
from ...instrument.changes import Inspect, LowPrecisionNoise, RoundingNoise, RunToStep
from ...judge import runs as judge
from ...judge.compare import Steps, has_signal
from ...judge.decide import first_finding
from ...judge.tolerances import Precision, against_eager, between_ranks, coarsest_rounding
from ..asking import Answer, Check, Pair, ReplicaRules, stopped_early
from .replica_exceptions import find_exceptions

_QUESTION = Question.MATCHES_EAGER
_GROSS_ERROR = 0.3  # Rounding on the kink of an activation cannot explain an error past this.


class EagerBaseline:
    def record(self, check: Check) -> Pair:
        eager = check.runs.get(check.eager)
        if eager.timed_out:
            return Pair(check, Recording(), eager)
        compiled = check.runs.get(check.compiled)
        if eager.failures and not compiled.failures and check.eager.get(Inspect):
            # The inspection's hooks are the only other difference between the two runs.
            pair = self.record(check.with_eager(check.eager.without(Inspect)))
            if pair.eager and not pair.eager.failures:
                return replace(pair, notes=[*pair.notes, Remark(Note.NOT_INSPECTED)])
            return pair
        if compiled.failures and not eager.failures:
            return _after_a_failure_with_compile(check, compiled, eager)
        return self.pair(check)

    def pair(self, check: Check) -> Pair:
        return _aligned(check, check.runs.get(check.compiled), check.runs.get(check.eager))

    def replica_rules(self, pair: Pair) -> ReplicaRules:
        assert pair.eager is not None
        ranks, (have, want) = pair.eager.ranks, _compared_steps(pair)
        if len(ranks) > 1 and not all(facts.group_size for facts in ranks):
            return ReplicaRules(obstacle=Remark(Obstacle.NO_PROCESS_GROUP, size=len(ranks)))
        precision = between_ranks(have)
        rules = find_exceptions(pair.check, want, pair.eager.inspections, precision)
        return replace(rules, precisions=[precision] * len(have), gradients_from=want)

    def compare(self, pair: Pair, *, wrong_anyway: bool) -> Answer:
        if not any(pair.steps):
            return stopped_early(_QUESTION)
        answer = _compare(pair.check, *_compared_steps(pair), wrong_anyway)
        return replace(answer, obstacle=_cannot_be_judged(pair) or answer.obstacle)


def _aligned(check: Check, compiled: Recording, eager: Recording) -> Pair:
    if compiled.failures or eager.failures:
        return Pair(check, compiled, eager, steps=[0] * len(compiled.ranks))
    aligned = judge.align(compiled, eager)
    pair = Pair(check, compiled, eager, steps=[aligned.steps] * len(eager.ranks))
    if aligned.remark and isinstance(aligned.remark.kind, Note):
        return replace(pair, notes=[aligned.remark])
    return replace(pair, obstacle=aligned.remark)


def _compared_steps(pair: Pair) -> tuple[Steps, Steps]:
    assert pair.eager is not None
    return pair.compiled.steps[: pair.steps[0]], pair.eager.steps[: pair.steps[0]]


def _after_a_failure_with_compile(check: Check, compiled: Recording, eager: Recording) -> Pair:
    """The compiled run may have failed in a step that the eager run never reached."""
    failed_at = 1 + max(len(facts.losses) for facts in compiled.ranks)
    again = check.runs.get(check.eager_again("without compile again", RunToStep(failed_at)))
    if again.failures and len(again.steps) < len(eager.steps):
        only_once = Remark(Obstacle.RUNS_ONLY_ONCE, failure=compiled.failures[0])
        return Pair(check, compiled, eager, obstacle=only_once)
    if compiled.timed_out and again.timed_out and len(compiled.steps) == len(eager.steps):
        pair = _aligned(check, replace(compiled, failures=[], timed_out=False), eager)
        return replace(pair, notes=[*pair.notes, Remark(Note.WATCH_CUT_SHORT, step=failed_at)])
    return Pair(check, compiled, replace(eager, failures=again.failures))


def _cannot_be_judged(pair: Pair) -> Remark | None:
    assert pair.eager is not None
    for inspection in pair.eager.inspections:
        if inspection.uninitialised:
            return Remark(Obstacle.UNINITIALISED, names=inspection.uninitialised)
    for facts, compilation in zip(pair.compiled.ranks, pair.compiled.compilations, strict=True):
        last = facts.recompiles[-1] if facts.recompiles else None
        if compilation.out_of_time and last and last.step >= len(facts.losses) - 1:
            return Remark(Obstacle.STILL_RECOMPILING, recompile=last)
    return None


def _unknown(kind: Obstacle, **facts: object) -> Answer:
    return Answer(_QUESTION, obstacle=Remark(kind, **facts))


def _compare(check: Check, compiled: Steps, eager: Steps, wrong_anyway: bool) -> Answer:
    precision = against_eager(compiled)
    if name := judge.first_unequal_start(compiled, eager, precision):
        seeds = [[step.conditions.seed for step in run[0]] for run in (compiled, eager)]
        return _unknown(Obstacle.UNEQUAL_START, name=name, other_seed=seeds[0] != seeds[1])
    calibration: list[Steps] = []
    rows = judge.compare_runs(compiled, eager, precision)
    if first_finding(rows) and wrong_anyway:
        return Answer(
            _QUESTION, skipped="The replicas differ even without compile. Fix that first."
        )
    if first_finding(rows) and coarsest_rounding(compiled):
        noisy = check.runs.get(check.eager_again("calibrating low precision", LowPrecisionNoise()))
        if len(noisy.steps) < len(eager):
            return _unknown(Obstacle.NOT_REPEATABLE, row=None)
        low_names = judge.low_precision_names(noisy.steps, eager, precision)
        precision, calibration = replace(precision, low_names=low_names), [noisy.steps]
        rows = judge.compare_runs(compiled, eager, precision, calibration)
    if first_finding(rows):
        answer = _rule_out_chance(check, compiled, eager, precision, calibration)
        return _rule_out_random_numbers(answer, compiled, eager, precision)
    obstacle = None if any(map(has_signal, eager)) else Remark(Obstacle.NO_GRADIENTS)
    return Answer(_QUESTION, comparisons=rows, obstacle=obstacle)


def _rule_out_chance(
    check: Check, compiled: Steps, eager: Steps, precision: Precision, calibration: list[Steps]
) -> Answer:
    """Before compile is blamed: does the job repeat itself, and what does rounding do to it?"""
    rounded = [check.runs.get(check.eager_again("without compile again")).steps]
    differs = first_finding(judge.compare_runs(rounded[0], eager, precision, calibration))
    if differs or len(rounded[0]) < len(eager):
        return _unknown(Obstacle.NOT_REPEATABLE, row=differs)
    for sign in (1, -1):
        noisy = check.runs.get(check.eager_again("with other rounding", RoundingNoise(sign)))
        rounded.append(noisy.steps)
        rows = judge.compare_runs(compiled, eager, precision, calibration + rounded)
        if not (culprit := first_finding(rows)):
            wider = Remark(Note.WIDER_TOLERANCE, steps=[])
            return Answer(_QUESTION, comparisons=rows, notes=[wider])
        if any(row.problem or row.error > _GROSS_ERROR for row in rows if row.step == culprit.step):
            break
    return Answer(_QUESTION, comparisons=rows)


def _rule_out_random_numbers(
    answer: Answer, compiled: Steps, eager: Steps, precision: Precision
) -> Answer:
    """Runs that differ from the forward pass on may only have drawn other random numbers."""
    if not (culprit := first_finding(answer.comparisons)):
        return answer
    have, want = compiled[culprit.step - 1], eager[culprit.step - 1]
    if judge.same_forward(have, want, precision):
        return replace(answer, same_forward=True)
    if judge.may_draw_other_numbers(have, want):
        return _unknown(Obstacle.OTHER_RANDOM_NUMBERS)
    return answer
