"""Comparing each rank with the others that should hold the same numbers."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from ..core.formats.results import Comparison, Problem
from ..core.recording import Projected, Step, Table, TensorRecord
from . import tolerances
from .assemble import Whole, assemble, seen_from
from .compare import Ranks, Steps, compare_copies, problem
from .measure import Tolerance, relative
from .tolerances import FULL_PRECISION, Precision

# With fewer elements, an update that depends only on signs can stay the same by chance.
_ENOUGH_ELEMENTS = 16


# A function that gives the tolerance for two copies that were computed separately. Its arguments
# are the name, the two copies and the tensor's size.
Apart = Callable[[str, Whole, Whole, float], Tolerance]


def _strict(name: str, copy: Whole, first: Whole, size: float) -> Tolerance:
    return Tolerance(size, FULL_PRECISION.floor)


def _model_parts(ranks: Ranks) -> list[object]:
    """For each rank, return which part of the model it holds.

    On CPUs all ranks round alike, so the parts do not matter and the list is empty.
    """
    if all(step.conditions.device == "cpu" for step in ranks):
        return []
    shards = (
        [(n, one.layout.shard) for n, one in _held_parameters(step).items()] for step in ranks
    )
    return [frozenset(pair for pair in pairs if pair[1]) for pairs in shards]


def _pairs(
    number: int, tables: Sequence[Table], parts: Sequence[object] = (), apart: Apart = _strict
) -> Iterator[tuple[Comparison, bool]]:
    """Compare each copy with an earlier one, and say whether a wrapper guarantees equality.

    Ranks with the same `parts` of the model get the result of one all-reduce, so they must meet the
    float32 tolerance at any precision. Tensor-parallel ranks hold different parts, and each
    computes the gradient of an unsharded weight for itself, so they get the tolerance that `apart`
    gives.
    """
    copies = assemble(tables)

    @cache
    def sizes() -> dict[str, float]:
        return tolerances.floored_sizes(tolerances.sizes_of(seen_from(0, copies)), Precision())

    for name, found in copies.items():
        firsts: dict[object, Whole] = {}
        for copy in found:
            scope, part = copy.layout.scope, tuple(parts[rank] for rank in copy.ranks if parts)
            first = firsts.setdefault((scope, part), copy)
            allow: Apart = _strict
            if first is copy:
                first, allow = firsts.setdefault(scope, copy), apart
            if first is not copy:
                tolerance = Tolerance(0.0, FULL_PRECISION.floor)
                if copy != first:
                    tolerance = allow(name, copy, first, sizes().get(name, 0.0))
                row = compare_copies(number, "replica", name, copy, first, tolerance)
                yield row, {*copy.ranks, *first.ranks} <= set(first.layout.group)


def _gradient_pairs(
    number: int, ranks: Ranks, precision: Precision
) -> Iterator[tuple[Comparison, bool]]:
    def apart(name: str, copy: Whole, first: Whole, size: float) -> Tolerance:
        strict = _strict(name, copy, first, size)
        if compare_copies(number, "replica", name, copy, first, strict).scale is not None:
            return strict  # Rounding does not scale a tensor. Clipping by a rank's own norm does.
        # A tiny gradient may be a sum of terms that cancel. Its noise then scales with the overall
        # RMS.
        size = size / FULL_PRECISION.least_size if first.rms < size / 2 else size
        return Tolerance(size, precision.of(name).floor)

    return _pairs(number, _gradients(ranks), _model_parts(ranks), apart)


def _drift(steps: Steps, name: str, copy: Whole, first: Whole, size: float) -> Tolerance:
    """Return how far two copies of a weight may drift when their gradients differ by rounding.

    Equal gradients permit no drift. Adam follows a gradient's sign. A relative error of e flips a
    share of about e of the signs, which changes the update by about the square root of e.
    """
    allowed, judgeable = FULL_PRECISION.floor * size, True
    for ranks in steps:
        gradients, before, after = (
            assemble([{name: table[name]} if name in table else {} for table in tables])
            for tables in zip(*((s.gradients, s.before, s.weights) for s in ranks), strict=True)
        )
        own, other = (seen_from(whole.ranks[0], gradients).get(name) for whole in (copy, first))
        if other and (error := relative(tolerances.gap(own, other), other.rms)):
            # This is a recipe. Its replay checks each rank's update against that rank's own
            # gradient.
            if not before:
                return Tolerance(math.inf, FULL_PRECISION.floor)
            ends = (seen_from(first.ranks[0], table).get(name) for table in (before, after))
            allowed += tolerances.MARGIN * math.sqrt(min(error, 1.0)) * tolerances.gap(*ends)
            # Above this error, a gradient that should be zero looks like a small one that is never
            # reduced.
            judgeable &= error <= tolerances.LOW_PRECISION.floor
    return Tolerance(allowed / FULL_PRECISION.floor, FULL_PRECISION.floor, judgeable)


def _held_parameters(step: Step) -> Table:
    return step.before or step.weights


def _gradients(ranks: Ranks) -> list[Table]:
    updated = {name for step in ranks for name in step.weights}
    return [{n: one for n, one in step.gradients.items() if n in updated} for step in ranks]


def compare_replicas(
    steps: Steps,
    precision: Precision,
    *,
    unclear: Collection[str] = (),
    reduced_later: Collection[str] = (),
    followed: Steps = (),
) -> list[Comparison]:
    """Compare the replicas' gradients and weights in the last of `steps`.

    The `unclear` tensors are left out, because they may not be replicas. The gradients in
    `reduced_later` had not been reduced yet when they were recorded. If the optimizers were given
    the gradients of another run, `followed` is that run.
    """
    number, ranks = len(steps), steps[-1]
    gradients = [row for row, _ in _gradient_pairs(number, ranks, precision)]
    rows = [row for row in gradients if row.name not in reduced_later]

    def apart(name: str, copy: Whole, first: Whole, size: float) -> Tolerance:
        return _drift(
            [] if name in reduced_later else followed[:number] or steps, name, copy, first, size
        )

    rows += [
        row for row, _ in _pairs(number, [s.weights for s in ranks], _model_parts(ranks), apart)
    ]
    # If one rank updates a parameter that another only holds, the new value is sent after the step.
    # Such parameters are therefore compared before each step.
    shared = {n for a in ranks for b in ranks for n in a.weights if n not in b.weights}
    before = [{name: one for name, one in step.before.items() if name in shared} for step in ranks]
    rows += [row for row, _ in _pairs(number, before)]
    groups = {
        name: one.layout.group for step in ranks for name, one in _held_parameters(step).items()
    }
    for name, group in groups.items():
        lacking = (
            rank
            for rank, step in enumerate(ranks)
            if rank in group and name not in _held_parameters(step)
        )
        rows += [problem(number, rank, "replica", name, Problem.MISSING) for rank in lacking]
    return [row for row in rows if row.name not in unclear]


def unequal_gradients(steps: Steps, precision: Precision) -> dict[str, bool]:
    """Map each gradient that differs between replicas to whether a wrapper guarantees equality."""
    found: dict[str, bool] = {}
    for row, guaranteed in (
        pair for ranks in steps for pair in _gradient_pairs(1, ranks, precision)
    ):
        if row.failed:
            found[row.name] = guaranteed or found.get(row.name, False)
    return found


def weights_stay_equal(steps: Steps) -> bool:
    """Return whether the replicas have exactly the same weights after every step."""
    pairs = (pair for ranks in steps for pair in _pairs(1, [step.weights for step in ranks]))
    return not any(row.error or row.problem for row, _ in pairs)


def started_apart(steps: Steps) -> set[str]:
    """Name the parameters whose replicas already differed when they were first recorded."""
    found, seen = set[str](), set[str]()
    for ranks in steps:
        new = [{n: one for n, one in step.before.items() if n not in seen} for step in ranks]
        found |= {row.name for row, _ in _pairs(1, new) if row.failed}
        seen |= {name for table in new for name in table}
    return found


def started_constant(steps: Steps) -> set[str]:
    """Name the parameters whose elements all started with one value, such as a bias of zeros.

    Such a parameter is the same on all ranks whether it is a replica or a shard.
    """
    first = ((name, _flat(record)) for name, record in steps[0][0].before.items() if record.values)
    return {name for name, values in first if bool((values == values[:1]).all())}


def unwrapped(steps: Steps) -> set[str]:
    """Name the parameters that no wrapper, such as DDP or FSDP, manages."""
    tables = (_held_parameters(step) for ranks in steps for step in ranks)
    return {name for table in tables for name, one in table.items() if not one.layout.wrapper}


def without_peer_gradient(steps: Steps) -> set[str]:
    """Name the parameters that one rank updates, and that another holds with no gradient."""
    pairs = ((one, other) for ranks in steps for one in ranks for other in ranks)
    return {n for a, b in pairs for n in a.weights if n in b.before and n not in b.gradients}


def held_by_some(steps: Steps) -> set[str]:
    """Name the updated parameters that some rank lacks, where no wrapper or pipeline says why."""
    return {
        name
        for ranks in steps
        for step in ranks
        for name, one in step.weights.items()
        if not one.layout.group and one.layout.stage is None
        if any(name not in _held_parameters(other) for other in ranks)
    }


def ignored_rank(
    names: Collection[str], plain: Steps, negated: Steps, rank: int
) -> dict[str, bool]:
    """Find the parameters whose updates stayed the same when the loss of `rank` was negated.

    Each name maps to whether that proves that the rank's gradient is ignored. If gradients are
    averaged, wherever that happens, the updates change. They stay the same for parameters, or
    slices of them, that their owner merely sends to the other ranks.
    """
    moved: dict[str, Tensor] = {}
    changed: dict[str, Tensor] = {}
    found: dict[str, bool] = {}
    projected = any(isinstance(one.values, Projected) for one in plain[-1][0].before.values())
    # Weights cannot be restored from random projections, so the two runs diverge after the first
    # step, and only that step is compared.
    for ranks, others in zip(plain[:1] if projected else plain, negated, strict=False):
        for step, other in zip(ranks, others, strict=True):
            for name, weight in (item for item in step.weights.items() if item[0] in names):
                # There is nothing to compare it with.
                if weight.layout.shard or name not in other.weights:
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
        # This slice would belong to another rank.
        far_slice = both.chunk(len(plain[0]), 1)[0 if rank else -1]
        counts = [(int(part[0].sum()), int(part[1].sum())) for part in (both, far_slice)]
        proof = any(same > 0.99 * total and total >= _ENOUGH_ELEMENTS for total, same in counts)
        if proof or counts[0][1] > 0.99 * counts[0][0]:
            found[name] = proof
    unseen = (name for name in names if name not in moved or not moved[name].any())
    return dict.fromkeys(unseen if projected else (), False) | found


def _flat(record: TensorRecord) -> Tensor:
    """Return the tensor's elements in one dimension, or its sample if it was projected."""
    assert record.values is not None
    sample = record.values.sample if isinstance(record.values, Projected) else None
    return (sample or record.values).load().flatten()
