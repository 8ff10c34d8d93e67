"""Comparing one recorded step with what it should have computed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import torch

from ..core.formats.results import Comparison, Kind, Problem
from ..core.recording import Step, Table
from ..core.topology import Topology
from . import tolerances
from .assemble import Whole, assemble, seen_from
from .measure import Tolerance, compare
from .tolerances import FULL_PRECISION, Precision, Tolerances

Ranks = Sequence[Step]  # One step, on every rank.
Steps = Sequence[Ranks]
Tables = Sequence[Table]  # One for each rank.
Rows = list[Comparison]


@dataclass(frozen=True)
class Expected:
    """One step of the reference, or of the run without compile."""

    number: int
    topology: Topology
    ranks: Ranks
    precision: Precision
    loss_size: float  # More than the loss itself, which may pass through zero.
    rounded: Sequence[Ranks] = ()  # `baseline` again, rounded in other ways.
    baseline: Ranks | None = None  # The reference, where `ranks` has values of the control.


def problem(number: int, rank: int, kind: Kind, name: str, what: Problem) -> Comparison:
    return Comparison(number, rank, kind, name, 0.0, FULL_PRECISION.floor, problem=what)


def compare_copies(
    number: int, kind: Kind, name: str, have: Whole, want: Whole | None, tolerance: Tolerance
) -> Comparison:
    """The comparison names the first rank whose shard is wrong."""
    if not have.covered:
        found = problem(number, have.ranks[0], kind, name, Problem.NOT_COVERED)
        return found if not want or want.covered else replace(found, problem=None, judgeable=False)
    if have == want and kind in ("buffer", "replica"):  # Such as a mask that holds -inf.
        return Comparison(number, have.ranks[0], kind, name, 0.0, tolerance.relative)
    expected = want.load() if want else None
    found = compare(number, have.ranks[0], kind, name, have.load(), expected, tolerance)
    if not found.failed:
        return found
    return replace(found, rank=have.first_rank_past(expected, tolerance.relative * tolerance.size))


def _names(expected: Expected, kind: Kind, have: Tables, want: Tables) -> Iterator[Comparison]:
    """A finding for each name that only one side has. Pipeline stages share their model's."""
    for group in expected.topology.data_groups:
        staged = {n for r in group for n, one in have[r].items() if one.layout.stage is not None}
        for rank in group:
            for name in (n for n in want[rank] if n not in have[rank] and n not in staged):
                yield problem(expected.number, rank, kind, name, Problem.MISSING)
            for name in (name for name in have[rank] if name not in want[rank]):
                yield problem(expected.number, rank, kind, name, Problem.EXTRA)


def _values(
    number: int, kind: Kind, have: Tables, runs: list[Tables], allow: Callable[..., Tolerances]
) -> Iterator[Comparison]:
    """`runs[0]` has the expected values. `allow` gets each of `runs` as a rank sees it."""
    actual, assembled = assemble(have), list(map(assemble, runs))
    allowed: dict[object, Tolerances] = {}  # Most ranks see the same, and are measured once.
    passed: dict[object, Comparison] = {}
    for rank in range(len(have)):
        views = [seen_from(rank, copies) for copies in assembled]
        if (key := tuple(tuple(view.items()) for view in views)) not in allowed:
            allowed[key] = allow(*views)
        by_name = allowed[key]
        for name, copy in ((n, c) for n, copies in actual.items() for c in copies):
            if copy.ranks[0] != rank:
                continue
            want = views[0].get(name)
            exact = by_name.get(name) or Tolerance(want.rms if want else 0, FULL_PRECISION.floor)
            row = passed.get((name, copy, want)) or compare_copies(
                number, kind, name, copy, want, exact
            )
            if row.failed:
                yield row
            else:
                passed[name, copy, want] = row
                yield from (replace(row, rank=holder) for holder in copy.ranks)


def _losses(ranks: Ranks, expected: Expected) -> Iterator[Comparison]:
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


def _table(ranks: Ranks, expected: Expected, kind: Kind, of: Callable[[Step], Table]) -> Rows:
    runs = [ranks, expected.ranks, expected.baseline or expected.ranks, *expected.rounded]
    have, want, baseline, *rounded = ([of(step) for step in run] for run in runs)
    # A gradient that the control lost too is still missing. Buffers are the control's alone.
    rows = list(_names(expected, kind, have, baseline if kind == "gradient" else want))
    allow = partial(tolerances.calibrated, expected.precision)
    return [*rows, *_values(expected.number, kind, have, [want, baseline, *rounded], allow)]


def _gradients(evaluation: int, step: Step) -> Table:
    """Of the parameters that this rank updated."""
    found, *_ = [step.gradients, *step.later_gradients][evaluation:] or [{}]
    return {name: one for name, one in found.items() if name in step.weights or not step.before}


def compare_step(ranks: Ranks, expected: Expected, *, buffers: bool = True) -> Rows:
    """Losses, gradients and buffers."""
    rows = [*_losses(ranks, expected), *_table(ranks, expected, "gradient", partial(_gradients, 0))]
    # A line search may end sooner or later. The update shows whether that mattered.
    for index in range(1, 1 + min(len(s.later_gradients) for s in [*ranks, *expected.ranks])):
        later = _table(ranks, expected, "gradient", partial(_gradients, index))
        rows += [replace(row, name=f"{row.name}, evaluation {index + 1}") for row in later]
    alone = replace(expected, topology=Topology(len(ranks)))
    return rows + _table(ranks, alone, "buffer", attrgetter("buffers")) if buffers else rows


def compare_updates(ranks: Ranks, expected: Expected) -> Rows:
    """`expected` is what an optimizer made of the same weights and the same gradients."""
    runs = [ranks, expected.ranks, *expected.rounded]
    have, want, *rounded = ([step.weights for step in run] for run in runs)
    allow = (
        tolerances.calibrated_updates if rounded else partial(tolerances.followed_updates, ranks)
    )
    before = [step.before for step in expected.ranks]
    rows = _values(expected.number, "update", have, [want, before, *rounded], allow)
    # A factor of the weight says nothing of its update.
    return [*_names(expected, "update", have, want), *(replace(row, scale=None) for row in rows)]


def reached_by_low_precision(rounded: Ranks, expected: Expected) -> frozenset[str]:
    """The tensors that `rounded` moves by more than float32 rounding could."""
    strict = replace(expected, precision=Precision(zero=expected.precision.zero), rounded=())
    return frozenset(row.name for row in compare_step(rounded, strict) if row.failed)


def has_signal(ranks: Ranks) -> bool:
    records = (record for step in ranks for record in step.gradients.values())
    return any(record.values and bool(record.values.load().any()) for record in records)
