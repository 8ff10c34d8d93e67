"""Does a step's gradient depend on how its samples are divided, and if so, why?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..core.by_name import FORCED_NORM, Clipping, Operations, SampleDigests, clipping_in
from ..core.recording import Recording
from ..core.training import Rounds
from .by_name import Gap, Ranks, loss, other_start

# A difference with no known cause is reported only from this size on.
LEAST_UNEXPLAINED = 0.01
_CLEAR = 0.05  # One step that differs by this much is enough. Otherwise two steps must differ.


class Signature(Enum):
    MEAN_OF_MEANS = auto()
    FACTOR = auto()
    GATHER = auto()
    CLIPPED_BY_SHARD = auto()
    CLIPPING = auto()
    PLACE = auto()  # The gradient depends on where a sample is, although the loss does not.
    UNEXPLAINED = auto()


@dataclass(frozen=True)
class Finding:
    signature: Signature
    where: str = ""
    factor: float | None = None
    names: Sequence[str] = ()  # These are set if only some parameters have the factor.
    counts: tuple[float, float] = (0.0, 0.0)  # The smallest and the largest number of terms.


def data_groups(digests: Sequence[SampleDigests]) -> tuple[int, ...]:
    """For each rank, give the first rank that read the same samples."""
    return tuple(digests.index(own) for own in digests)


def _batch_sizes(run: Recording, rounds: Rounds, number: int) -> list[int]:
    return [
        len(batch)
        for rank in run.sample_digests
        for batches, stride in zip(rank, rounds.strides, strict=False)
        for batch in batches[number * stride : (number + 1) * stride]
    ]


def usable_steps(run: Recording, rounds: Rounds) -> list[int]:
    """List the indices of the steps whose samples were recorded.

    An epoch's last batch is left out if it is smaller, since one such step hardly matters.
    """
    first = _batch_sizes(run, rounds, 0)
    if len(first) != len(run.sample_digests) * sum(rounds.strides):
        return []
    return [
        index
        for index, number in enumerate(rounds.of_step[: len(run.named_steps)])
        if number >= 0 and len(sizes := _batch_sizes(run, rounds, number)) == len(first)
        if sizes == first or len(set(first)) > len(rounds.strides)
    ]


@dataclass(frozen=True)
class Division:
    """A run that divides the samples in another way, beside the run that was left as it is."""

    job: Recording
    other: Recording
    rounds: Rounds
    stride: int  # The number of batches that the other run takes in a round.

    def _is_in_step(self, index: int) -> bool:
        """A gradient scaler may have skipped a step in only one of the runs."""
        fetched = [step[0].fetched for step in self.other.named_steps if step[0].fetched]
        have = self.other.named_steps[index][0].fetched
        return bool(fetched) and have - fetched[0] == self.stride * self.rounds.of_step[index]

    @property
    def gaps(self) -> dict[int, Gap]:
        """Compare the gradients of each step that both runs computed from the same weights."""
        found = {}
        for index in usable_steps(self.job, self.rounds):
            if index >= len(self.other.named_steps) or not self._is_in_step(index):
                continue
            have, want = self.job.named_steps[index], self.other.named_steps[index]
            is_forced = clipping_in(self.rounds.of_step[index]) is Clipping.FORCED
            if not (is_forced and have[0].operations.clip_line) and not other_start(have, want):
                found[index] = Gap.of_gradients(have, want)
        return {index: gap for index, gap in found.items() if gap.has_signal}

    def losses_agree(self, index: int, tolerance: float) -> bool:
        have, want = loss(self.job.named_steps[index]), loss(self.other.named_steps[index])
        return have is not None and want is not None and math.isclose(have, want, rel_tol=tolerance)


def differing(gaps: dict[int, Gap], tolerance: float) -> dict[int, Gap]:
    wrong = {index: gap for index, gap in gaps.items() if gap.wrong(tolerance)}
    is_clear = any(gap.size() > max(_CLEAR, 2 * tolerance) for gap in wrong.values())
    return wrong if is_clear or len(wrong) >= min(2, len(gaps)) else {}


def _holds_shards(ranks: Ranks) -> bool:
    held = [{(name, part.shard, part.stage) for name, part in s.gradients.items()} for s in ranks]
    return any(one != held[0] for one in held)


def clipped_by_shard(job: Recording, rounds: Rounds) -> Finding | None:
    """If each rank's own shard ends up with the norm that was asked for, the whole has more."""
    for ranks, number in zip(job.named_steps, rounds.of_step, strict=False):
        is_forced = clipping_in(number) is Clipping.FORCED and ranks[0].operations.clip_line
        norms = [step.gradient_norm for step in ranks]
        if is_forced and _holds_shards(ranks):
            total = Gap.of_gradients(ranks, ranks).scale / FORCED_NORM
            if total > 1.15 and all(math.isclose(n, FORCED_NORM, rel_tol=0.02) for n in norms):
                return Finding(Signature.CLIPPED_BY_SHARD, ranks[0].operations.clip_line, total)
    return None


def _unequal_counts(operations: Sequence[Operations]) -> Iterator[Finding]:
    for key in operations[0].counts:
        counts = [count for one in operations for count in one.counts.get(key, [])]
        if not math.isclose(min(counts), max(counts), rel_tol=1e-4):
            yield Finding(Signature.MEAN_OF_MEANS, key[0], counts=(min(counts), max(counts)))


def _divides_by(operations: Operations, number: int) -> bool:
    ratios = (divisor / number for divisor in operations.constant_divisors)
    return any(ratio > 0.5 and math.isclose(ratio, round(ratio)) for ratio in ratios)


def assumes_its_batches(
    job: Recording, index: int, gap: Gap, tolerance: float, length: int
) -> bool:
    """Return whether the job differs from one process only because it divides by a constant.

    One process gets larger batches than its script expects. So `loss.sum() / batch_size` is too
    large there by the number of ranks, and `loss / len(loader)` is too small by that much.
    """
    size, groups = len(job.sample_digests[0][0][0]), len(set(data_groups(job.sample_digests)))
    operations, factor = job.named_steps[index][0].operations, gap.factor(tolerance)
    if factor is None and (names := gap.wrong(tolerance)):
        factor = gap.factor(tolerance, names)
    if factor and math.isclose(factor, groups, rel_tol=2 * tolerance):
        return length > 2 and not operations.all_reduce_line and _divides_by(operations, length)
    if factor and math.isclose(factor * groups, 1, rel_tol=2 * tolerance):
        is_a_sum = operations.sum_line and not operations.gather_line
        return bool(is_a_sum) and (size == 1 or _divides_by(operations, size))
    return False


def name_cause(job: Recording, rounds: Rounds, wrong: dict[int, Gap], tolerance: float) -> Finding:
    index = min(wrong)
    gap, ranks = wrong[index], job.named_steps[index]
    operations, norms = ranks[0].operations, [step.gradient_norm for step in ranks]
    if _holds_shards(ranks) and math.isclose(min(norms), max(norms), rel_tol=1e-4):
        return Finding(Signature.CLIPPED_BY_SHARD, operations.clip_line)
    if operations.clip_line and clipping_in(rounds.of_step[index]) is Clipping.AS_WRITTEN:
        return Finding(Signature.CLIPPING, operations.clip_line)
    names: list[str] = []
    if (factor := gap.factor(tolerance)) is None:
        factor = gap.factor(tolerance, names := gap.wrong(tolerance))
    counted = (_unequal_counts([s.operations for s in job.named_steps[n]]) for n in wrong)
    if factor is None and (found := next((one for step in counted for one in step), None)):
        return found
    if operations.gather_line and (factor is None or factor < 1):
        return Finding(Signature.GATHER, operations.gather_line)
    if factor is not None:
        where = operations.all_reduce_line if factor > 1 else operations.sum_line
        return Finding(Signature.FACTOR, where, factor, names)
    return Finding(Signature.UNEXPLAINED)
