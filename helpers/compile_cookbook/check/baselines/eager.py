"""Comparing a job with itself in eager mode. A job that agrees at once needs only two runs."""

from dataclasses import dataclass, replace
from functools import cached_property

from ...core.formats.results import Comparison, Note, Obstacle, Question, Remark
from ...core.recording import Event, Recording
from ...instrument.changes import (
    GoFurther,
    HigherPrecision,
    Inspect,
    LowPrecisionNoise,
    RecordToStep,
    RoundingNoise,
    RunToStep,
    WatchTraining,
)
from ...judge import runs as judge
from ...judge.compare import Steps, has_signal
from ...judge.decide import first_finding
from ...judge.referee import refereed
from ...judge.tolerances import Precision, against_eager, between_ranks, coarsest_rounding
from ...report.sentences.verdict import sentence
from ..asking import Answer, Check, Pair, ReplicaRules, stopped_early
from ..faults import was_compiling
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
            pair = self.record(check.with_eager(check.eager.without(Inspect, WatchTraining)))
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
    aligned, first = judge.align(compiled, eager), 0
    if check.eager.get(GoFurther) or check.eager.get(RecordToStep):
        first = judge.first_steps(eager.steps, check.steps)
    compiled, eager = (judge.with_next_calls(run, aligned.steps) for run in (compiled, eager))
    pair = Pair(check, compiled, eager, [aligned.steps] * len(eager.ranks), first_steps=first)
    if not aligned.remark or isinstance(aligned.remark.kind, Note):
        return replace(pair, notes=[aligned.remark] if aligned.remark else [])
    if aligned.steps >= first > 0 and Event.WENT_FURTHER in eager.events:
        why = sentence(aligned.remark)
        return replace(pair, notes=[Remark(Note.STOPPED_SOONER, step=aligned.steps, why=why)])
    if aligned.remark.kind is Obstacle.OTHER_PARAMETERS:
        pair = replace(pair, steps=[0] * len(eager.ranks))
    return replace(pair, obstacle=aligned.remark)


def _compared_steps(pair: Pair) -> tuple[Steps, Steps]:
    assert pair.eager is not None
    return pair.compiled.steps[: pair.steps[0]], pair.eager.steps[: pair.steps[0]]


def _after_a_failure_with_compile(check: Check, compiled: Recording, eager: Recording) -> Pair:
    """The compiled run may have failed in a step that the eager run never reached."""
    failed_at = 1 + max(len(facts.losses) for facts in compiled.ranks)
    went_further = Event.WENT_FURTHER in compiled.events
    if went_further and compiled.timed_out and was_compiling(compiled.failures):
        pair = _aligned(check, replace(compiled, failures=[], timed_out=False), eager)
        why = "The compiled run was still compiling when its time ran out."
        return replace(pair, notes=[Remark(Note.STOPPED_SOONER, step=pair.steps[0], why=why)])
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


@dataclass(frozen=True)
class _Yardstick:
    """The two runs, and all that further runs have shown about their rounding so far."""

    compiled: Steps
    eager: Steps
    precision: Precision
    rounded: tuple[Steps, ...] = ()
    referee: Steps = ()

    @cached_property
    def rows(self) -> list[Comparison]:
        rows = judge.compare_runs(self.compiled, self.eager, self.precision, self.rounded)
        if self.referee and first_finding(rows):
            return refereed(rows, self.compiled, self.eager, self.referee, self.precision)
        return rows


def _compare(check: Check, compiled: Steps, eager: Steps, wrong_anyway: bool) -> Answer:
    precision = against_eager(compiled)
    if name := judge.first_unequal_start(compiled, eager, precision):
        seeds = [[step.conditions.seed for step in run[0]] for run in (compiled, eager)]
        return _unknown(Obstacle.UNEQUAL_START, name=name, other_seed=seeds[0] != seeds[1])
    found = _Yardstick(compiled, eager, precision)
    if first_finding(found.rows) and wrong_anyway:
        return Answer(
            _QUESTION, skipped="The replicas differ even without compile. Fix that first."
        )
    if first_finding(found.rows) and coarsest_rounding(compiled):
        outcome = _allow_for_low_precision(check, found)
        if isinstance(outcome, Answer):
            return outcome
        found = outcome
    if first_finding(found.rows):
        answer = _rule_out_chance(check, found)
        return _rule_out_random_numbers(answer, compiled, eager, found.precision)
    obstacle = None if any(map(has_signal, eager)) else Remark(Obstacle.NO_GRADIENTS)
    notes = [Remark(Note.REFEREED)] if found.referee else []
    return Answer(_QUESTION, comparisons=found.rows, obstacle=obstacle, notes=notes)


def _allow_for_low_precision(check: Check, found: _Yardstick) -> _Yardstick | Answer:
    """Measure what 16-bit rounding does to the job, and then ask a run in float32 if need be."""
    eager = found.eager
    if any(row.failed and row.kind != "update" for row in found.rows):
        noisy = check.runs.get(check.eager_again("calibrating low precision", LowPrecisionNoise()))
        if len(noisy.steps) < len(eager):
            return _could_not_calibrate(noisy)
        low_names = judge.low_precision_names(noisy.steps, eager, found.precision)
        precision = replace(found.precision, low_names=low_names)
        found = replace(found, precision=precision, rounded=(noisy.steps,))
    failed = [row for row in found.rows if row.failed]
    if not failed or all(row.problem or row.scale is not None for row in failed):
        return found
    only_updates = all(row.kind == "update" for row in failed)
    has_16_bit_update = any(s.conditions.low_precision_update for r in found.compiled for s in r)
    if only_updates and not has_16_bit_update:
        return found
    referee = check.runs.get(check.eager_again("in float32", HigherPrecision(only_updates)))
    if len(referee.steps) >= len(eager):
        return replace(found, referee=referee.steps)
    return _could_not_calibrate(referee) if only_updates else found


def _could_not_calibrate(run: Recording) -> Answer:
    if run.failures:
        return _unknown(Obstacle.CALIBRATION_FAILED, failure=run.failures[0])
    return _unknown(Obstacle.NOT_REPEATABLE, row=None)


def _rule_out_chance(check: Check, found: _Yardstick) -> Answer:
    """Before compile is blamed: does the job repeat itself, and what does rounding do to it?"""
    again = check.runs.get(check.eager_again("without compile again")).steps
    rows = judge.compare_runs(again, found.eager, found.precision, found.rounded)
    differs = first_finding(row for row in rows if not row.is_supplementary)
    if differs or len(again) < len(found.eager):
        return _unknown(Obstacle.NOT_REPEATABLE, row=differs)
    found = replace(found, rounded=(*found.rounded, again))
    for sign in (1, -1):
        noisy = check.runs.get(check.eager_again("with other rounding", RoundingNoise(sign)))
        found = replace(found, rounded=(*found.rounded, noisy.steps))
        if not (culprit := first_finding(found.rows)):
            wider = Remark(Note.WIDER_TOLERANCE, steps=[])
            return Answer(_QUESTION, comparisons=found.rows, notes=[wider])
        at_step = (row for row in found.rows if row.step == culprit.step)
        if any(row.problem or row.error > _GROSS_ERROR for row in at_step):
            break
    return Answer(_QUESTION, comparisons=found.rows)


def _rule_out_random_numbers(
    answer: Answer, compiled: Steps, eager: Steps, precision: Precision
) -> Answer:
    """Runs that differ from the forward pass on may only have drawn other random numbers."""
    if not (culprit := first_finding(answer.comparisons)):
        return answer
    if culprit.kind == "output":  # The comparison of calls has allowed for random numbers.
        return answer
    have, want = compiled[culprit.step - 1], eager[culprit.step - 1]
    if judge.same_forward(have, want, precision):
        return replace(answer, same_forward=True)
    if judge.may_draw_other_numbers(have, want):
        return _unknown(Obstacle.OTHER_RANDOM_NUMBERS)
    return answer
