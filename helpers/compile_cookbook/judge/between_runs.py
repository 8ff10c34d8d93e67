"""Comparing a script's runs with each other, where one process cannot give a reference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..observe.store import Stored
from ..result import Comparison, Kind
from ..script.record import ScriptStep
from .measure import (
    FULL_PRECISION,
    LOW_PRECISION,
    Gauge,
    Limits,
    distance,
    gauges,
    reference_sizes,
    rms,
)
from .tensors import compare_ranks, compare_replicas, sizes_of

Steps = list[list[ScriptStep]]  # [step - 1][rank]

# These backends run eager's own kernels. Any other makes new ones, which round in other places.
_SAME_KERNELS = {"eager", "aot_eager"}
_NEW_KERNELS = replace(FULL_PRECISION, floor=2e-4)
_NEW_KERNELS_LOW = replace(LOW_PRECISION, floor=5e-2)
_NOISE = 1e-5  # In float32, a gradient under this share of the whole is terms that cancelled.
_WEIGHT_ROUNDINGS = 2


def makes_kernels(subject: Steps) -> bool:
    return any(not set(step.backends) <= _SAME_KERNELS for ranks in subject for step in ranks)


def limits_for(subject: Steps) -> Limits:
    low = any(step.low_precision or step.tf32 for ranks in subject for step in ranks)
    if makes_kernels(subject):
        return _NEW_KERNELS_LOW if low else _NEW_KERNELS
    return LOW_PRECISION if low else FULL_PRECISION


def _gap(one: Stored | None, other: Stored | None) -> float:
    if one == other or not (one and other) or one.shape != other.shape:
        return 0.0
    return distance(one.load(), other.load())


def _table(
    number: int,
    rank: int,
    kind: Kind,
    have: Mapping[str, Stored | None],
    want: Mapping[str, Stored | None],
    jostled: Sequence[Mapping[str, Stored | None]],
    limits: Limits,
) -> Iterator[Comparison]:
    sizes = reference_sizes(sizes_of(want), limits, zero=_NOISE)
    rounding = {n: max((_gap(run.get(n), want[n]) for run in jostled), default=0) for n in sizes}
    rows = compare_ranks(number, kind, [have], [want], gauges(sizes, rounding, limits))
    return (replace(row, rank=rank) for row in rows)


def _updates(
    number: int, rank: int, have: ScriptStep, want: ScriptStep, allowance: float
) -> Iterator[Comparison]:
    """Both optimizers had the same gradients, so the weights differ by their last bits at most."""
    gauge = {}
    for name, stored in want.weights.items():
        weight = stored.load()
        resolution = (
            torch.finfo(weight.dtype).eps * rms(weight) if weight.is_floating_point() else 0
        )
        size = _gap(stored, want.before[name]) + _WEIGHT_ROUNDINGS * resolution / allowance
        gauge[name] = Gauge(size, allowance, math.isfinite(size))
    rows = compare_ranks(number, "update", [have.weights], [want.weights], gauge)
    return (replace(row, rank=rank, scale=None) for row in rows)


def compare_runs(
    run: Steps, control: Steps, limits: Limits, jostled: Sequence[Steps] = ()
) -> list[Comparison]:
    """Each rank with the same rank of the control. `jostled` runs widen the allowance."""
    rows: list[Comparison] = []
    for number, (ranks, peers) in enumerate(zip(run, control, strict=False), start=1):
        for rank, (have, want) in enumerate(zip(ranks, peers, strict=True)):
            others = [steps[number - 1][rank] for steps in jostled if len(steps) >= number]
            table = partial(_table, number, rank, limits=limits)
            # A line search may end sooner or later. The update shows whether that mattered.
            shared = [n for n in want.gradients if n in have.gradients or n in want.weights]
            rows += table(
                "gradient",
                {
                    n: g
                    for n, g in have.gradients.items()
                    if n in want.gradients or n in have.weights
                },
                {name: want.gradients[name] for name in shared},
                [other.gradients for other in others],
            )
            # A compiled optimizer may compute in bf16 inside, as Muon does.
            allowance = (_NEW_KERNELS_LOW if have.compiled_update else FULL_PRECISION).floor
            rows += _updates(number, rank, have, want, allowance)
            changed = [n for n, b in want.buffers.items() if have.buffers.get(n, b) != b]
            if changed:
                finite = {n: b for n, b in want.buffers.items() if b.load().isfinite().all()}
                finite |= {name: want.buffers[name] for name in changed}
                own = {name: have.buffers.get(name, stored) for name, stored in finite.items()}
                rows += table("buffer", own, finite, [other.buffers for other in others])
    return rows


def _original(ranks: list[ScriptStep], unclear: set[str], rank: int, name: str) -> int:
    layout = ranks[rank].layouts.get(name)
    if layout is None or name in unclear:
        return rank
    same = (r for r, step in enumerate(ranks) if name in step.layouts)
    return next(r for r in same if ranks[r].layouts[name].shard == layout.shard)


def _differing(ranks: list[ScriptStep], part: str) -> set[str]:
    tables = [getattr(step, part) for step in ranks]
    rows = compare_replicas(1, tables, partial(_original, ranks, set()))
    return {row.name for row in rows if row.failed}


def started_apart(control: Steps) -> set[str]:
    found, seen = set[str](), set[str]()
    for ranks in control:
        if new := ranks[0].weights.keys() - seen:
            found |= _differing(ranks, "before") & new
            seen |= new
    return found


def maybe_shards(control: Steps) -> set[str]:
    """Parameters under no wrapper whose weights and gradients both differ between ranks.

    They are shards that the script cut itself, or replicas that it neither seeds nor reduces.
    """
    if not any(step.collectives for step in control[-1]):
        return set()  # Shards would have needed a collective.
    bare = {n for ranks in control for s in ranks for n, at in s.layouts.items() if not at.wrapper}
    if not (apart := bare & started_apart(control)):
        return set()
    return apart & set().union(*(_differing(ranks, "gradients") for ranks in control))


def _reduced_in_optimizer(ranks: list[ScriptStep]) -> bool:
    """Whether the weights moved, and are still the same to the bit on every replica."""
    return any(step.weights != step.before for step in ranks) and all(
        stored == ranks[_original(ranks, set(), rank, name)].weights[name]
        for rank, step in enumerate(ranks)
        for name, stored in step.weights.items()
    )


def compare_all_replicas(run: Steps, control: Steps, unclear: set[str]) -> list[Comparison]:
    rows: list[Comparison] = []
    for number, (ranks, peers) in enumerate(zip(run, control, strict=False), start=1):
        original = partial(_original, ranks, unclear)
        if not (_reduced_in_optimizer(peers) and _differing(peers, "gradients")):
            rows += compare_replicas(number, [step.gradients for step in ranks], original)
        rows += compare_replicas(number, [step.weights for step in ranks], original)
    return rows


def first_unequal_start(run: Steps, control: Steps, limits: Limits) -> str | None:
    """A parameter that the two runs did not even begin with alike."""
    for rank, (have, want) in enumerate(zip(run[0], control[0], strict=True)):
        if have.before != want.before and have.before.keys() == want.before.keys():
            for row in _table(1, rank, "update", have.before, want.before, [], limits):
                if row.failed:
                    return row.name
    return None


def same_loss(have: ScriptStep, want: ScriptStep, limits: Limits) -> bool:
    """Whether the forward passes agree. Another dropout mask can move a loss by very little."""
    return math.isclose(have.loss, want.loss, rel_tol=limits.floor / 50)


def has_signal(control: Steps) -> bool:
    gradients = (g for ranks in control for step in ranks for g in step.gradients.values())
    return any(gradient is not None and bool(gradient.load().any()) for gradient in gradients)
