"""Comparing one recorded step with what it should have computed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import torch

from ..core.formats.results import TOTAL_NORM, UNCLIPPED, Comparison, Kind, Problem
from ..core.recording import Step, Table, TensorRecord
from ..core.topology import Topology
from . import tolerances
from .assemble import Whole, assemble, seen_from
from .direction import wrong_directions
from .measure import Tolerance, compare
from .tolerances import FULL_PRECISION, Precision, Tolerances

Ranks = Sequence[Step]  # One step, on every rank.
Steps = Sequence[Ranks]
Tables = Sequence[Table]  # One for each rank.
Rows = list[Comparison]


@dataclass(frozen=True)
class Expected:
    """What one step should compute, according to the one-process reference or the eager run."""

    number: int
    topology: Topology
    ranks: Ranks
    precision: Precision
    # The size that an error in the loss is relative to. The loss itself will not do, because it may
    # pass through zero.
    loss_size: float
    rounded: Sequence[Ranks] = ()  # The same step as `baseline`, computed with different rounding.
    # The one-process reference, if there is one. `ranks` may then hold values from the eager run.
    baseline: Ranks | None = None


def problem(number: int, rank: int, kind: Kind, name: str, what: Problem) -> Comparison:
    return Comparison(number, rank, kind, name, 0.0, FULL_PRECISION.floor, problem=what)


def compare_copies(
    number: int, kind: Kind, name: str, have: Whole, want: Whole | None, tolerance: Tolerance
) -> Comparison:
    """Compare two copies of a tensor. A failure names the first rank whose shard is wrong."""
    if not have.covered:
        found = problem(number, have.ranks[0], kind, name, Problem.NOT_COVERED)
        return found if not want or want.covered else replace(found, problem=None, judgeable=False)
    # Identical copies pass even if they are not finite, like a mask that holds -inf.
    if have == want and kind in ("buffer", "replica"):
        return Comparison(number, have.ranks[0], kind, name, 0.0, tolerance.relative)
    expected = want.load() if want else None
    found = compare(number, have.ranks[0], kind, name, have.load(), expected, tolerance)
    if not found.failed:
        return found
    return replace(found, rank=have.first_rank_past(expected, tolerance.relative * tolerance.size))


def _compare_names(
    expected: Expected, kind: Kind, have: Tables, want: Tables
) -> Iterator[Comparison]:
    """Yield a failure for each name that only one side has.

    A name is not missing if another stage of the same pipeline holds it.
    """
    for group in expected.topology.data_groups:
        staged = {n for r in group for n, one in have[r].items() if one.layout.stage is not None}
        for rank in group:
            for name in (n for n in want[rank] if n not in have[rank] and n not in staged):
                yield problem(expected.number, rank, kind, name, Problem.MISSING)
            for name in (name for name in have[rank] if name not in want[rank]):
                yield problem(expected.number, rank, kind, name, Problem.EXTRA)


def _compare_values(
    number: int,
    kind: Kind,
    have: Tables,
    runs: Sequence[Tables],
    tolerances_for: Callable[..., Tolerances],
) -> Iterator[Comparison]:
    """Compare the tensors in `have` with the expected ones, which are in `runs[0]`.

    `tolerances_for` is called with one argument for each of `runs`: its tensors as one rank sees
    them.
    """
    actual, assembled = assemble(have), list(map(assemble, runs))
    # Most ranks see the same tensors, so their tolerances are computed only once.
    allowed: dict[object, Tolerances] = {}
    passed: dict[object, Comparison] = {}
    for rank in range(len(have)):
        views = [seen_from(rank, copies) for copies in assembled]
        if (key := tuple(tuple(view.items()) for view in views)) not in allowed:
            allowed[key] = tolerances_for(*views)
        by_name = allowed[key]
        for name, copy in ((n, c) for n, copies in actual.items() for c in copies):
            if copy.ranks[0] != rank:
                continue
            want = views[0].get(name)
            tolerance = by_name.get(name) or Tolerance(
                want.rms if want else 0, FULL_PRECISION.floor
            )
            row = passed.get((name, copy, want)) or compare_copies(
                number, kind, name, copy, want, tolerance
            )
            if row.failed:
                yield row
            else:
                passed[name, copy, want] = row
                yield from (replace(row, rank=holder) for holder in copy.ranks)


def _compare_losses(ranks: Ranks, expected: Expected) -> Iterator[Comparison]:
    baseline = expected.baseline or expected.ranks
    pairs = [
        (a.loss, b.loss) for run in expected.rounded for a, b in zip(run, baseline, strict=True)
    ]
    moved = max((abs(a - b) for a, b in pairs if a is not None and b is not None), default=0.0)
    allowed = tolerances.for_rounding(
        {"loss": expected.loss_size}, {"loss": moved}, expected.precision
    )
    for rank, (have, want) in enumerate(zip(ranks, expected.ranks, strict=True)):
        if have.loss is None or want.loss is None:
            continue
        # A script's loss may be NaN without compile too, and its gradients still be sound.
        if expected.baseline or math.isfinite(have.loss) or math.isfinite(want.loss):
            pair = torch.tensor([have.loss, want.loss], dtype=torch.float64, device="cpu")
            yield compare(expected.number, rank, "loss", "loss", pair[0], pair[1], allowed["loss"])


def _compare_table(
    ranks: Ranks, expected: Expected, kind: Kind, of: Callable[[Step], Table]
) -> Rows:
    """Compare the names and the values in the table that `of` selects from each step."""
    runs = [ranks, expected.ranks, expected.baseline or expected.ranks, *expected.rounded]
    have, want, baseline, *rounded = ([of(step) for step in run] for run in runs)
    # A gradient counts as missing even if the eager run lacks it too. Buffers are compared only
    # with the eager run's.
    rows = list(_compare_names(expected, kind, have, baseline if kind == "gradient" else want))
    tolerances_for = partial(tolerances.calibrated, expected.precision)
    return [
        *rows,
        *_compare_values(expected.number, kind, have, [want, baseline, *rounded], tolerances_for),
    ]


def _gradients(evaluation: int, step: Step) -> Table:
    """Return the gradient of every trainable parameter, whether or not this step updated it.

    `evaluation` counts the calls of the optimizer's closure from 0.
    """
    evaluations = [step.gradients, *step.later_gradients]
    found = evaluations[evaluation] if evaluation < len(evaluations) else {}
    idle = (name for name in step.before if name not in found and name not in step.weights)
    return {**found, **{name: TensorRecord(None, step.before[name].layout) for name in idle}}


def _compare_unclipped(ranks: Ranks, expected: Expected) -> Rows:
    """Compare the gradients as `backward` left them.

    A run leaves one out if nothing changed it afterwards, and the step's gradients then have it.
    """
    pairs = list(zip(ranks, expected.ranks, strict=True))
    shared = [[name for name in have.unclipped if name in want.unclipped] for have, want in pairs]
    lost = [
        problem(expected.number, rank, "gradient", name, Problem.NONE)
        for rank, (have, want) in enumerate(pairs)
        for name, record in want.unclipped.items()
        if name != TOTAL_NORM and name not in have.unclipped
        if not ((kept := have.gradients.get(name.removesuffix(UNCLIPPED))) and kept.values)
        if record.values and bool(record.values.load().any())
    ]
    if not any(shared):
        return lost
    runs = [ranks, expected.ranks, expected.baseline or expected.ranks, *expected.rounded]
    have, *others = (
        [
            {n: s.unclipped[n] for n in names if n in s.unclipped}
            for s, names in zip(run, shared, strict=True)
        ]
        for run in runs
    )
    tolerances_for = partial(tolerances.calibrated, expected.precision)
    return [*lost, *_compare_values(expected.number, "gradient", have, others, tolerances_for)]


def compare_step(ranks: Ranks, expected: Expected, *, buffers: bool = True) -> Rows:
    """Compare the losses, the gradients and, unless `buffers` is false, the buffers of one step."""
    rows = [
        *_compare_losses(ranks, expected),
        *_compare_unclipped(ranks, expected),
        *_compare_table(ranks, expected, "gradient", partial(_gradients, 0)),
    ]
    # A line search may take more evaluations in one run than in the other. Comparing the update
    # shows whether that mattered.
    for index in range(1, 1 + min(len(s.later_gradients) for s in [*ranks, *expected.ranks])):
        later = _compare_table(ranks, expected, "gradient", partial(_gradients, index))
        rows += [replace(row, name=f"{row.name}, evaluation {index + 1}") for row in later]
    if buffers:
        each_rank_alone = replace(expected, topology=Topology(len(ranks)))
        rows += _compare_table(ranks, each_rank_alone, "buffer", attrgetter("buffers"))
    return rows


def compare_updates(ranks: Ranks, expected: Expected) -> Rows:
    """Compare the weights after a step.

    `expected` holds the result of an optimizer that had the same weights and the same gradients.
    """
    runs = [ranks, expected.ranks, *expected.rounded]
    have, want, *rounded = ([step.weights for step in run] for run in runs)
    tolerances_for = (
        tolerances.calibrated_updates if rounded else partial(tolerances.followed_updates, ranks)
    )
    before = [step.before for step in expected.ranks]
    rows = _compare_values(
        expected.number, "update", have, [want, before, *rounded], tolerances_for
    )
    # `scale` is dropped, because a factor between two weights says nothing about their updates.
    return [
        *_compare_names(expected, "update", have, want),
        # Unlike the float64 reference, its calibration rounds the weights as the run does.
        *wrong_directions(expected.number, have, rounded[0] if rounded else want, before),
        *(replace(row, scale=None) for row in rows),
    ]


def reached_by_low_precision(rounded: Ranks, expected: Expected) -> frozenset[str]:
    """Name the tensors that differ in `rounded` by more than float32 rounding can explain."""
    strict = replace(expected, precision=Precision(zero=expected.precision.zero), rounded=())
    return frozenset(row.name for row in compare_step(rounded, strict) if row.failed)


def has_signal(ranks: Ranks) -> bool:
    """Return whether any gradient has an element that is not zero."""
    records = (record for step in ranks for record in step.gradients.values())
    return any(record.values and bool(record.values.load().any()) for record in records)
