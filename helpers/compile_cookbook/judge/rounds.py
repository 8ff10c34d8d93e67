"""Working out which of a script's batches went into which optimizer step."""

from collections.abc import Sequence
from itertools import pairwise

from ..core.training import LoaderPass, Rounds, Training

MOST_ROUNDS = 4


def _rounds_of(this: LoaderPass) -> tuple[int, tuple[int, ...]] | None:
    """Return the pass's number of batches in a round, and the round of each step.

    A framework may fetch a batch ahead, so only the differences between the counts are used.
    """
    counts = sorted(set(this.fetched) - {0})[:MOST_ROUNDS]
    strides = [new - old for old, new in pairwise(counts)]
    if not (this.is_batched and this.trains and strides) or counts[0] < strides[0]:
        return None
    even = 1 + next((n for n, one in enumerate(strides) if one != strides[0]), len(strides))
    # Later steps with the last count may have used batches of another pass.
    steps = this.fetched[: 1 + this.fetched.index(counts[even - 1])]
    return strides[0], tuple(counts.index(count) if count else -1 for count in steps)


def find_rounds(ranks: Sequence[Training]) -> Rounds | None:
    """Return None unless every rank takes the same number of batches from a loader in each step."""
    found = [
        {number: one for number, this in enumerate(rank.passes) if (one := _rounds_of(this))}
        for rank in ranks
    ]
    if not (found and all(found)):
        return None
    # A pass that gives a batch only now and then, as for validation, takes more steps for a round.
    candidates = (of_step for _, of_step in found[0].values())
    of_step = min(candidates, key=lambda steps: len(steps) / (1 + steps[-1]))
    chosen = [
        {n: stride for n, (stride, steps) in one.items() if steps == of_step} for one in found
    ]
    if len({tuple(one.values()) for one in chosen}) > 1:
        return None
    return Rounds(tuple(map(tuple, chosen)), tuple(chosen[0].values()), of_step)
