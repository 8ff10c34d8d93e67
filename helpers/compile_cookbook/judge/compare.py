"""Comparing one recorded step with what it should have computed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import torch

from ..core.recording import Step, Table
from ..core.results import Comparison, Kind, Problem
from ..core.topology import Topology
from . import allowance
from .allowance import FULL_PRECISION, Precision
from .assemble import Copies, Whole, assemble, seen_from
from .measure import Tolerance, compare

Ranks = Sequence[Step]  # One step, on every rank.
Tolerances = Callable[[int], dict[str, Tolerance]]  # For a rank's tensors.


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
        return Comparison(number, have.ranks[0], kind, name, 0.0, tolerance.allowance)
    expected = want.load() if want else None
    found = compare(number, have.ranks[0], kind, name, have.load(), expected, tolerance)
    if not found.failed:
        return found
    return replace(found, rank=have.first_rank_past(expected, tolerance.allowance * tolerance.size))


def _names(
    expected: Expected, kind: Kind, have: list[Table], want: Sequence[Table]
) -> Iterator[Comparison]:
    """A finding for each name that only one side has. Pipeline stages share their model's."""
    for group in expected.topology.data_groups:
        staged = {n for r in group for n, one in have[r].items() if one.layout.stage is not None}
        for rank in group:
            for name in (n for n in want[rank] if n not in have[rank] and n not in staged):
                yield problem(expected.number, rank, kind, name, Problem.MISSING)
            for name in (name for name in have[rank] if name not in want[rank]):
                yield problem(expected.number, rank, kind, name, Problem.EXTRA)


def _tensors(
    expected: Expected,
    kind: Kind,
    have: list[Table],
    want: list[Table],
    tolerances: Tolerances,
    named: Sequence[Table] = (),
) -> Iterator[Comparison]:
    """`named` says which names there must be, if `want` does not."""
    yield from _names(expected, kind, have, named or want)
    actual, wanted = assemble(have), assemble(want)
    done: dict[object, Comparison] = {}  # Replicas that agree are measured once.
    for rank in range(len(have)):
        own = {n: c for n, copies in actual.items() for c in copies if c.ranks[0] == rank}
        theirs, allowed = seen_from(rank, wanted), tolerances(rank) if own else {}
        for name, copy in ((n, c) for n, c in own.items() if n in (named or want)[rank]):
            if (key := (name, copy, peer := theirs.get(name))) in done:
                row, first = done[key], next(c for c in actual[name] if c == copy)
                yield replace(row, rank=copy.ranks[first.ranks.index(row.rank)])
                continue
            tolerance = allowed.get(name) or Tolerance(
                peer.rms if peer else 0, FULL_PRECISION.floor
            )
            done[key] = compare_copies(expected.number, kind, name, copy, peer, tolerance)
            yield done[key]


def _once_for_each_view(
    tables: list[Copies], measure: Callable[..., dict[str, Tolerance]]
) -> Tolerances:
    """Calls `measure` with each table as a rank sees it. Most ranks see the same."""
    known: dict[object, dict[str, Tolerance]] = {}

    def for_rank(rank: int) -> dict[str, Tolerance]:
        views = [seen_from(rank, copies) for copies in tables]
        if (key := tuple(tuple(view.items()) for view in views)) not in known:
            known[key] = measure(*views)
        return known[key]

    return for_rank


def _calibrated(expected: Expected, table: Callable[[Step], Table]) -> Tolerances:
    def measure(*views: dict[str, Whole]) -> dict[str, Tolerance]:
        values, baseline, *rounded = views
        precision = expected.precision
        sizes = allowance.reference_sizes(allowance.sizes_of(baseline), precision)
        moved = {
            n: max((allowance.gap(r.get(n), baseline[n]) for r in rounded), default=0.0)
            for n in sizes
        }
        found = allowance.tolerances(sizes, moved, precision)
        if values != baseline:  # The same allowances at other sizes, as with dropout on.
            for name, size in allowance.floored_sizes(
                allowance.sizes_of(values), precision
            ).items():
                known = found.get(name, Tolerance(0.0, precision.of(name).floor))
                found[name] = replace(known, size=max(size, known.size))
        return found

    runs = [expected.ranks, expected.baseline or expected.ranks, *expected.rounded]
    return _once_for_each_view([assemble(list(map(table, run))) for run in runs], measure)


def _losses(ranks: Ranks, expected: Expected) -> Iterator[Comparison]:
    pairs = (
        pair
        for run in expected.rounded
        for pair in zip(run, expected.baseline or expected.ranks, strict=True)
    )
    moved = [abs(a.loss - b.loss) for a, b in pairs if a.loss is not None and b.loss is not None]
    rounding = {"loss": max(moved, default=0.0)}
    tolerance = allowance.tolerances({"loss": expected.loss_size}, rounding, expected.precision)[
        "loss"
    ]
    for rank, (have, want) in enumerate(zip(ranks, expected.ranks, strict=True)):
        if have.loss is None or want.loss is None:
            continue
        if not (expected.baseline or math.isfinite(have.loss) or math.isfinite(want.loss)):
            continue  # Without compile too, and the gradients may still be sound.
        pair = torch.tensor([have.loss, want.loss], dtype=torch.float64, device="cpu")
        yield compare(expected.number, rank, "loss", "loss", pair[0], pair[1], tolerance)


def _gradients(ranks: Ranks, expected: Expected, evaluation: int) -> Iterator[Comparison]:
    def table(step: Step) -> Table:
        found = [step.gradients, *step.later_gradients][evaluation : evaluation + 1] or [{}]
        return {n: one for n, one in found[0].items() if n in step.weights or not step.before}

    have, want = list(map(table, ranks)), list(map(table, expected.ranks))
    named = list(map(table, expected.baseline or ()))  # What both runs lost is still missing.
    rows = _tensors(expected, "gradient", have, want, _calibrated(expected, table), named)
    suffix = f", evaluation {evaluation + 1}" if evaluation else ""
    return (replace(row, name=row.name + suffix) for row in rows)


def compare_step(ranks: Ranks, expected: Expected, *, buffers: bool = True) -> list[Comparison]:
    """Losses, gradients and buffers."""
    rows = list(_losses(ranks, expected))
    # A line search may end sooner or later. The update shows whether that mattered.
    for evaluation in range(1 + min(len(s.later_gradients) for s in [*ranks, *expected.ranks])):
        rows += _gradients(ranks, expected, evaluation)
    if buffers:
        have, want = ([step.buffers for step in run] for run in (ranks, expected.ranks))
        alone = replace(expected, topology=Topology(len(ranks)))
        rows += _tensors(alone, "buffer", have, want, _calibrated(expected, attrgetter("buffers")))
    return rows


def compare_updates(ranks: Ranks, expected: Expected) -> list[Comparison]:
    """`expected` is what an optimizer made of the same weights and the same gradients."""
    have, want = ([step.weights for step in run] for run in (ranks, expected.ranks))
    tables = [assemble([step.before for step in expected.ranks]), assemble(want)]
    if expected.rounded:
        tables.append(assemble([step.weights for step in expected.rounded[0]]))
        tolerances = _once_for_each_view(tables, allowance.calibrated_updates)
    else:
        compiled = any(step.conditions.compiled_update for step in ranks)
        tolerances = _once_for_each_view(
            tables, lambda *views: allowance.followed_updates(views[0], views[1], compiled)
        )
    # A factor of the weight says nothing of its update.
    return [
        replace(row, scale=None) for row in _tensors(expected, "update", have, want, tolerances)
    ]


def reached_by_low_precision(rounded: Ranks, expected: Expected) -> frozenset[str]:
    """The tensors that `rounded` moves by more than float32 rounding could."""
    strict = replace(expected, precision=Precision(zero=expected.precision.zero), rounded=())
    return frozenset(row.name for row in compare_step(rounded, strict) if row.failed)


def has_signal(ranks: Ranks) -> bool:
    records = (record for step in ranks for record in step.gradients.values())
    return any(record.values and bool(record.values.load().any()) for record in records)
