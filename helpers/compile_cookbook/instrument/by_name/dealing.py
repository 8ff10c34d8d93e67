"""This module divides the samples of a round among ranks and micro-batches in another way."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from ...core.spec import StorePlace
from ...core.training import Rounds
from ...launch.in_rank.worker import own_rank

Order = Literal["dealt again", "reversed", "joined"]
BATCHES_PER_PASS = 100_000  # This only keeps the file names of two passes apart.


@dataclass(frozen=True)
class Dealing:
    source: StorePlace  # This has the samples of the run that was left as it is.
    order: Order
    groups: tuple[int, ...]  # For each rank, the first rank that read the same samples.
    strides: tuple[int, ...]  # For each training pass, this run's number of batches in a round.

    def samples(self, rounds: Rounds, slot: int, index: int) -> list[bytes] | None:
        """Return batch `index` of this rank's training pass number `slot`."""
        readers, stride = sorted(set(self.groups)), rounds.strides[slot]
        number, position = divmod(index, self.strides[slot])
        files = [slot * BATCHES_PER_PASS + number * stride + one for one in range(stride)]
        store = self.source.open()
        batches = [store.get("samples", rank, [file]) for file in files for rank in readers]
        if number >= rounds.count or not all(batches):
            return None
        if self.order != "joined":
            position = position * len(readers) + readers.index(self.groups[own_rank()])
        return deal(batches, self.order, self.strides[slot])[position]


def deal(batches: Sequence[list[bytes]], order: Order, joined_count: int) -> list[list[bytes]]:
    """Divide a round's samples anew.

    Dealing again moves every boundary by half a batch. That keeps neighbouring samples together,
    as a loss over several answers to one prompt needs. Reversing moves no boundary.
    """
    if order == "reversed":
        return [batch[::-1] for batch in batches[::-1]]
    samples, sizes = [one for batch in batches for one in batch], list(map(len, batches))
    if order == "joined":
        ends = [len(samples) * part // joined_count for part in range(joined_count + 1)]
    else:
        shift = min(sizes) // 2
        samples, ends = samples[shift:] + samples[:shift], list(accumulate(sizes, initial=0))
    return [samples[start:stop] for start, stop in pairwise(ends)]
