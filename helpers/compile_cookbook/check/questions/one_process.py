"""Does the job train what one process would? This is asked where the baseline is the eager run.

The gradient of a step must not depend on how its samples are divided. One process gets them all,
and the job's own ranks get them dealt again. Each of the two runs finds faults that the other
misses. docs/training.md describes the method.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ...core.formats.results import Question, Remark, WarningKind
from ...core.recording import Event, Recording
from ...core.spec import RankChange
from ...core.training import Rounds
from ...instrument.by_name.dealing import Dealing, Order
from ...instrument.changes import LowPrecisionNoise, WatchTraining
from ...instrument.changes.by_name import Source
from ...instrument.changes.one_rank import OneRank
from ...judge import by_name, division
from ...judge.by_name import Gap
from ...judge.division import Division, Finding, Signature
from ...report.sentences import division as wording
from ...report.sentences.division import NotDone
from ..asking import Answer, Compared, stopped_early
from ..held_runs import HeldRuns

_QUESTION = Question.MATCHES_ONE_PROCESS
# A sharded model with more parameters than this may not fit into one process.
_MOST_PARAMETERS = 200e6
Gaps = dict[int, Gap]


@dataclass(frozen=True)
class _Outcome:
    """What one way of dividing the samples showed, or why it showed nothing."""

    gaps: Gaps
    why_not: str = ""


def _not_done(reason: NotDone, **facts: object) -> _Outcome:
    return _Outcome({}, wording.not_done(reason, **facts))


@dataclass(frozen=True)
class _Divisions:
    held: HeldRuns
    rounds: Rounds
    job: Recording

    @cached_property
    def groups(self) -> tuple[int, ...]:
        return division.data_groups(self.job.sample_digests)

    @cached_property
    def first_step(self) -> by_name.Ranks:
        return self.job.named_steps[division.usable_steps(self.job, self.rounds)[0]]

    def run(self, order: Order, *changes: RankChange, times: int = 1) -> Division:
        held, strides = self.held, tuple(times * one for one in self.rounds.strides)
        dealing = Dealing(held.check.runs.store(held.as_it_is), order, self.groups, strides)
        spec = held.spec(wording.LABELS[order], dealing, *changes)
        if order == "joined":
            spec = replace(spec.changed(OneRank()), world_size=spec.world_size and 1)
        run = held.check.runs.get(spec)
        run = replace(run, named_steps=by_name.with_names_of(self.first_step, run.named_steps))
        return Division(self.job, run, self.rounds, strides[0])

    def _outcome(self, found: Division) -> _Outcome:
        if gaps := found.gaps:
            return _Outcome(gaps)
        if found.other.failures:
            return _not_done(NotDone.FAILED, failure=found.other.failures[0])
        steps = zip(self.job.named_steps, found.other.named_steps, strict=False)
        if names := [name for pair in steps if (name := by_name.other_start(*pair))]:
            return _not_done(NotDone.OTHER_START, name=names[-1])
        return _not_done(NotDone.NO_SIGNAL)

    def dealt_again(self) -> _Outcome:
        if len(set(self.groups)) * max(self.rounds.strides) == 1:
            return _not_done(NotDone.ONE_BATCH)
        if min(len(batch) for batch in self.job.sample_digests[0][0]) == 1:
            return _not_done(NotDone.ONE_SAMPLE)
        return self._outcome(self.run("dealt again"))

    def in_one_process(self) -> _Outcome:
        held, first = self.held, self.first_step
        if len(self.groups) == 1:
            return _not_done(NotDone.ONE_RANK)
        if name := next(by_name.unequal_replicas(first, "state"), None):
            return _not_done(NotDone.UNKNOWN_SHARDS, name=name)
        size = sum(map(math.prod, by_name.shapes(first).values()))
        is_divided = any(facts.held_share < 0.999 for facts in held.eager.ranks)
        if size > _MOST_PARAMETERS and (
            is_divided or any(p.stage for p in first[-1].state.values())
        ):
            return _not_done(NotDone.TOO_LARGE)
        found, times = self.run("joined"), 1
        if Event.STARTS_RANKS in found.other.events:
            return _not_done(NotDone.SEVERAL_RANKS)
        if (fetched := _stride(found.other)) > found.stride and fetched % found.stride == 0:
            # The script accumulates more micro-batches when it has fewer ranks.
            found = self.run("joined", times=(times := fetched // found.stride))
        steps = found.other.named_steps
        if steps and not found.gaps and not by_name.other_shape(self.job.named_steps[0], steps[0]):
            found = self.run("joined", self._from_the_jobs_weights(), times=times)
        outcome = self._outcome(found)
        length = held.eager.training[0].passes[self.rounds.passes[0][0]].length
        sizes = ((index, gap, self.floor, length) for index, gap in outcome.gaps.items())
        if any(division.assumes_its_batches(self.job, *one) for one in sizes):
            return _not_done(NotDone.OWN_BATCH_SIZE)
        return outcome

    def _from_the_jobs_weights(self) -> RankChange:
        """A model that is built in shards gets other random weights when it has other ranks."""
        held, steps = self.held, 1 + self.rounds.of_step.index(1)
        keeping = replace(held.recording, steps=steps, keeps_steps=steps)
        store = held.check.runs.store(held.spec("keeping the weights", None, keeping))
        return replace(held.recording, source=Source(store, len(self.groups)))

    @cached_property
    def floor(self) -> float:
        tf32 = self.held.eager.steps[0][0].conditions.tf32
        is_low = tf32 or by_name.is_low_precision(self.job.named_steps)
        return by_name.LOW_PRECISION if is_low else by_name.FULL_PRECISION

    def tolerance(self) -> float | None:
        """Measure what low precision does to the gradient. Return None if that fails."""
        if self.floor == by_name.FULL_PRECISION:
            return self.floor
        spec = self.held.spec("calibrating low precision", None, LowPrecisionNoise())
        noisy = self.held.check.runs.get(spec)
        gaps = Division(self.job, noisy, self.rounds, self.rounds.strides[0]).gaps
        return max(self.floor, *(2 * gap.size() for gap in gaps.values())) if gaps else None


def _stride(run: Recording) -> int:
    counts = sorted({step[0].fetched for step in run.named_steps} - {0})
    return counts[1] - counts[0] if len(counts) > 1 else 0


def _largest(gaps: Gaps) -> float:
    return max((gap.size() for gap in gaps.values()), default=0.0)


def _warning(finding: Finding, sizes: dict[Order, float], ranks: int) -> Answer:
    remark = Remark(WarningKind.DIFFERS_FROM_ONE_PROCESS, finding=finding, sizes=sizes, ranks=ranks)
    return Answer(_QUESTION, warnings=[remark])


def _skipped(reason: NotDone, **facts: object) -> Answer:
    return Answer(_QUESTION, skipped=wording.skipped(reason, **facts))


def _explain(divisions: _Divisions, outcomes: dict[Order, _Outcome]) -> Answer | None:
    """Rule out rounding and randomness, and name the cause. Return None if nothing is left."""
    if (tolerance := divisions.tolerance()) is None:
        return _skipped(NotDone.NOT_CALIBRATED)
    wrong = {order: division.differing(one.gaps, tolerance) for order, one in outcomes.items()}
    if not (sizes := {order: _largest(gaps) for order, gaps in wrong.items() if gaps}):
        return None
    size, groups = max(sizes.values()), len(set(divisions.groups))
    # Reversing moves each sample to another place, and keeps it in the same company.
    moved = divisions.run("reversed")
    if not (gaps := moved.gaps) or _largest(gaps) > max(tolerance, size / 4):
        same_loss = all(moved.losses_agree(index, tolerance / 200) for index in gaps)
        if same_loss and _largest(gaps) > 0.1 + tolerance:
            return _warning(Finding(Signature.PLACE), sizes, groups)
        return _skipped(NotDone.CHANCE)
    finding = division.name_cause(
        divisions.job, divisions.rounds, wrong["joined"] or wrong["dealt again"], tolerance
    )
    if finding.signature is not Signature.UNEXPLAINED:
        return _warning(finding, sizes, groups)
    # Dealing again changes no shape, so a script that assumes its batch size cannot upset it.
    if sizes.get("dealt again", 0.0) >= division.LEAST_UNEXPLAINED:
        return _warning(finding, sizes, groups)
    return _skipped(NotDone.UNEXPLAINED, size=size)


def ask(compared: Compared) -> Answer:
    check, eager = compared.pair.check, compared.pair.eager
    if not check.is_script:
        why = "One process cannot draw the random numbers that the ranks drew."
        missed = "A fault that both runs share, such as a sum in place of a mean, is not found."
        return Answer(_QUESTION, skipped=f"{why} {missed}")
    if not (eager and eager.steps):
        return stopped_early(_QUESTION)
    if not compared.trains_as_written:
        return _skipped(NotDone.OTHER_FAULT)
    if not check.eager.get(WatchTraining):
        return _skipped(NotDone.NOT_WATCHED)
    held = HeldRuns(check, eager)
    if not (rounds := held.rounds):
        has_loader = any(this.trains for rank in eager.training for this in rank.passes)
        return _skipped(NotDone.UNEVEN_LOADER if has_loader else NotDone.NO_LOADER)
    job = check.runs.get(held.as_it_is)
    if not division.usable_steps(job, rounds):
        if job.failures:
            return _skipped(NotDone.FAILED_WHEN_HELD, failure=job.failures[0])
        return _skipped(NotDone.UNEVEN_LOADER)
    divisions = _Divisions(held, rounds, job)
    outcomes: dict[Order, _Outcome] = {
        "joined": divisions.in_one_process(),
        "dealt again": divisions.dealt_again(),
    }
    differs = any(division.differing(one.gaps, divisions.floor) for one in outcomes.values())
    answer = _explain(divisions, outcomes) if differs else None
    if not (answer and answer.warnings) and (finding := division.clipped_by_shard(job, rounds)):
        return _warning(finding, {}, len(job.ranks))
    if answer:
        return answer
    held_equal = {what for ranks in job.named_steps for s in ranks for what in s.operations.held}
    agreed = {order: (len(o.gaps), _largest(o.gaps)) for order, o in outcomes.items() if o.gaps}
    left_out = {order: one.why_not for order, one in outcomes.items() if not one.gaps}
    text = wording.covered(agreed, left_out, sorted(held_equal))
    return Answer(_QUESTION, covered=text) if agreed else Answer(_QUESTION, skipped=text)
