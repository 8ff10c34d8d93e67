"""Comparing each rank with the others that should hold the same numbers."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache

import torch

from ..core.recording import Step, Table
from ..core.results import Comparison, Problem
from . import allowance
from .allowance import FULL_PRECISION, Precision
from .assemble import Whole, assemble, seen_from
from .compare import Ranks, compare_copies, problem
from .measure import Tolerance

Steps = Sequence[Ranks]
_ENOUGH_ELEMENTS = 16  # Fewer can all keep their update by chance, if it follows only a sign.


def _pairs(number: int, tables: Sequence[Table]) -> Iterator[tuple[Comparison, bool]]:
    """Each copy against the first, and whether a wrapper guarantees that they are replicas.

    Replicas get one all-reduce's result, so they are held to the float32 floor at any precision.
    """
    copies = assemble(tables)

    @cache
    def sizes() -> dict[str, float]:
        return allowance.floored_sizes(allowance.sizes_of(seen_from(0, copies)), Precision())

    for name, found in copies.items():
        firsts: dict[object, Whole] = {}
        for copy in found:
            if (first := firsts.setdefault(copy.layout.scope, copy)) is not copy:
                size = 0.0 if copy == first else sizes().get(name, 0.0)
                row = compare_copies(
                    number, "replica", name, copy, first, Tolerance(size, FULL_PRECISION.floor)
                )
                yield row, {*copy.ranks, *first.ranks} <= set(first.layout.group)


def _held(step: Step) -> Table:
    return step.before or step.weights


def _gradients(ranks: Ranks) -> list[Table]:
    updated = {name for step in ranks for name in step.weights}
    return [{n: one for n, one in step.gradients.items() if n in updated} for step in ranks]


def _updated_by_some(ranks: Ranks) -> set[str]:
    """Parameters that one rank's optimizer updates, and another rank only holds."""
    updated = {name for step in ranks for name in step.weights}
    return {n for step in ranks for n in step.before if n in updated and n not in step.weights}


def compare_replicas(
    number: int, ranks: Ranks, *, unclear: Collection[str] = (), reduced_later: Collection[str] = ()
) -> list[Comparison]:
    """`unclear` tensors may be no replicas, and `reduced_later` gradients are still local."""
    rows = [row for row, _ in _pairs(number, _gradients(ranks)) if row.name not in reduced_later]
    rows += [row for row, _ in _pairs(number, [step.weights for step in ranks])]
    shared = _updated_by_some(ranks)  # Those are sent to the others after the step, if at all.
    before = [{name: one for name, one in step.before.items() if name in shared} for step in ranks]
    rows += [row for row, _ in _pairs(number, before)]
    groups = {
        (name, rank): 0
        for s in ranks
        for name, one in _held(s).items()
        for rank in one.layout.group
    }
    lacking = ((n, r) for n, r in groups if r < len(ranks) and n not in _held(ranks[r]))
    rows += [problem(number, rank, "replica", name, Problem.MISSING) for name, rank in lacking]
    return [row for row in rows if row.name not in unclear]


def unequal_gradients(steps: Steps) -> dict[str, bool]:
    """Where replicas have different gradients, and whether a wrapper guarantees equal ones."""
    found: dict[str, bool] = {}
    for row, guaranteed in (pair for ranks in steps for pair in _pairs(1, _gradients(ranks))):
        if row.failed:
            found[row.name] = guaranteed or found.get(row.name, False)
    return found


def weights_stay_equal(steps: Steps) -> bool:
    pairs = (pair for ranks in steps for pair in _pairs(1, [step.weights for step in ranks]))
    return not any(row.failed for row, _ in pairs)


def started_apart(steps: Steps) -> set[str]:
    found, seen = set[str](), set[str]()
    for ranks in steps:
        new = [{n: one for n, one in step.before.items() if n not in seen} for step in ranks]
        found |= {row.name for row, _ in _pairs(1, new) if row.failed}
        seen |= {name for table in new for name in table}
    return found


def unwrapped(steps: Steps) -> set[str]:
    tables = (_held(step) for ranks in steps for step in ranks)
    return {name for table in tables for name, one in table.items() if not one.layout.wrapper}


def updated_by_some(steps: Steps) -> set[str]:
    return set[str]().union(*map(_updated_by_some, steps))


def held_by_some(steps: Steps) -> set[str]:
    """Updated parameters that some rank lacks, where no wrapper or pipeline says who has them."""
    return {
        name
        for ranks in steps
        for step in ranks
        for name, one in step.weights.items()
        if not one.layout.group and one.layout.stage is None
        if any(name not in _held(other) for other in ranks)
    }


def ignored_gradients(plain: Steps, negated: Steps, rank: int) -> set[str] | None:
    """The parameters whose update stayed the same when `rank`'s gradients were negated.

    An optimizer that averages over the ranks has none. One that only sends each parameter, or each
    slice of it, from its owner to the others has many. None if no weight moved, so nothing shows.
    """
    tested: dict[str, torch.Tensor] = {}
    changed: dict[str, torch.Tensor] = {}
    for ranks, others in zip(plain, negated, strict=False):
        step, other = ranks[rank], others[rank]
        for name, weight in step.weights.items():
            records = weight, step.before[name], step.gradients[name], other.weights[name]
            if len(loaded := [r.values.load().flatten() for r in records if r.values]) == 4:
                after, before, gradient, theirs = loaded
                tested[name] = tested.get(name, False) | ((after != before) & (gradient != 0))
                changed[name] = changed.get(name, False) | (after != theirs)
    if not (most := max((int(mask.sum()) for mask in tested.values()), default=0)):
        return None
    return {
        name
        for name, mask in tested.items()
        for part in (slice(None), slice(len(mask) // len(plain[0])))  # All, and rank 0's slice.
        if mask[part].sum() >= min(most, _ENOUGH_ELEMENTS)
        if not (changed[name] & mask)[part].any()
    }
