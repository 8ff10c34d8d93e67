"""Comparing each rank with the others that should hold the same numbers."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from ..core.recording import Step, Table, TensorRecord
from ..core.results import Comparison, Problem
from . import allowance
from .allowance import FULL_PRECISION, Precision
from .assemble import Whole, assemble, seen_from
from .compare import Ranks, Steps, compare_copies, problem
from .measure import Tolerance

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


def compare_replicas(
    number: int, ranks: Ranks, *, unclear: Collection[str] = (), reduced_later: Collection[str] = ()
) -> list[Comparison]:
    """`unclear` tensors may be no replicas, and `reduced_later` gradients are still local."""
    rows = [row for row, _ in _pairs(number, _gradients(ranks)) if row.name not in reduced_later]
    rows += [row for row, _ in _pairs(number, [step.weights for step in ranks])]
    # What one rank updates and another only holds is sent over after the step, if at all.
    shared = {n for a in ranks for b in ranks for n in a.weights if n not in b.weights}
    before = [{name: one for name, one in step.before.items() if name in shared} for step in ranks]
    rows += [row for row, _ in _pairs(number, before)]
    groups = {name: one.layout.group for step in ranks for name, one in _held(step).items()}
    for name, group in groups.items():
        lacking = (
            rank for rank, step in enumerate(ranks) if rank in group and name not in _held(step)
        )
        rows += [problem(number, rank, "replica", name, Problem.MISSING) for rank in lacking]
    return [row for row in rows if row.name not in unclear]


def unequal_gradients(steps: Steps) -> dict[str, bool]:
    """Where replicas have different gradients, and whether a wrapper guarantees equal ones."""
    found: dict[str, bool] = {}
    for row, guaranteed in (pair for ranks in steps for pair in _pairs(1, _gradients(ranks))):
        if row.failed:
            found[row.name] = guaranteed or found.get(row.name, False)
    return found


def weights_stay_equal(steps: Steps) -> bool:
    """To the bit."""
    pairs = (pair for ranks in steps for pair in _pairs(1, [step.weights for step in ranks]))
    return not any(row.error or row.problem for row, _ in pairs)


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


def without_peer_gradient(steps: Steps) -> set[str]:
    """Parameters that one rank updates, and that another holds with no gradient."""
    pairs = ((one, other) for ranks in steps for one in ranks for other in ranks)
    return {n for a, b in pairs for n in a.weights if n in b.before and n not in b.gradients}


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


def ignored_rank(
    names: Collection[str], plain: Steps, negated: Steps, rank: int
) -> dict[str, bool]:
    """The updates that stayed the same when `rank`'s loss was negated, and whether that is proof.

    Gradients that are averaged, wherever that happens, give none. Parameters, or slices of them,
    that are only sent from their owner to the other ranks give many.
    """
    moved: dict[str, Tensor] = {}
    changed: dict[str, Tensor] = {}
    found: dict[str, bool] = {}
    for ranks, others in zip(plain, negated, strict=False):
        for step, other in zip(ranks, others, strict=True):
            for name, weight in (item for item in step.weights.items() if item[0] in names):
                if weight.layout.shard or name not in other.weights:  # Nothing to set beside it.
                    found[name] = False
                    continue
                after, before, theirs = map(_flat, (weight, step.before[name], other.weights[name]))
                own = ranks[rank].gradients.get(name)
                matters = _flat(own) != 0 if own and own.values else True
                moved[name] = moved.get(name, False) | ((after != before) & matters)
                changed[name] = changed.get(name, False) | (
                    (after - theirs).abs() > 0.01 * (after - before).abs()
                )
    for name, mask in moved.items():
        both = torch.stack([mask, mask & ~changed[name]])
        far_slice = both.chunk(len(plain[0]), 1)[0 if rank else -1]  # Another rank's.
        counts = [(int(part[0].sum()), int(part[1].sum())) for part in (both, far_slice)]
        proof = any(same > 0.99 * total and total >= _ENOUGH_ELEMENTS for total, same in counts)
        if proof or counts[0][1] > 0.99 * counts[0][0]:
            found[name] = proof
    return found


def _flat(record: TensorRecord) -> Tensor:
    assert record.values is not None
    return record.values.load().flatten()
