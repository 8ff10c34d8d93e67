"""The tolerance of each tensor, which is how far rounding alone can move it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..core.recording import Step
from .assemble import Whole
from .measure import Tolerance, distance, pooled_rms, relative

# Two correct computations round differently, so one may be this many times further off than the
# other.
MARGIN = 4.0
# An update that is smaller than this many rounding errors of its weight is treated as having that
# size.
_UPDATE_ROUNDINGS = 64
# Two optimizers with the same gradients may differ by this many rounding errors of a weight.
_WEIGHT_ROUNDINGS = 2
COMPILED_UPDATE = 1e-3  # The tolerance for what a compiled optimizer computes.
_SIGNAL = 2.0  # A tensor counts as tested if it is this many times larger than its tolerance.
_SAME_KERNELS = {"eager", "aot_eager"}  # Other backends generate kernels that round differently.

Sizes = Mapping[str, tuple[float, int]]  # Each tensor's RMS and number of elements.
View = Mapping[str, Whole]
Tolerances = dict[str, Tolerance]


@dataclass(frozen=True)
class Limits:
    floor: float  # The tolerance is never below this.
    cap: float  # Past this tolerance a gross fault could hide, so nothing is judged.
    least_size: float  # A tensor's size is at least this share of the RMS of all of its kind.
    margin: float = MARGIN


FULL_PRECISION = Limits(floor=5e-5, cap=0.1, least_size=1e-2)
LOW_PRECISION = Limits(floor=1e-2, cap=0.3, least_size=1e-1)


@dataclass(frozen=True)
class Precision:
    """Which limits apply to which tensor.

    A float32 tensor keeps its strict limits even if others are bf16.
    """

    all_low: bool = False
    low_names: frozenset[str] = frozenset()
    full: Limits = FULL_PRECISION
    low: Limits = LOW_PRECISION
    # An expected tensor below this share of the overall RMS counts as exactly zero.
    zero: float = 1e-10

    def of(self, name: str) -> Limits:
        return self.low if self.all_low or name in self.low_names else self.full


def makes_kernels(steps: Sequence[Sequence[Step]]) -> bool:
    """Return whether a backend was used that generates its own kernels, as Inductor does."""
    return any(not set(s.conditions.backends) <= _SAME_KERNELS for ranks in steps for s in ranks)


def against_eager(steps: Sequence[Sequence[Step]]) -> Precision:
    """Return the limits for comparing a run with the eager run.

    No tensor gets the low-precision limits until a calibration run shows that it needs them. That
    run moves each value by up to two rounding errors, so its margin is half the usual one.
    """
    full = replace(FULL_PRECISION, floor=2e-4) if makes_kernels(steps) else FULL_PRECISION
    low = replace(LOW_PRECISION, floor=max(full.floor, coarsest_rounding(steps)), margin=MARGIN / 2)
    return Precision(full=full, low=low, zero=1e-5)


def coarsest_rounding(steps: Sequence[Sequence[Step]]) -> float:
    """Return the largest relative error of one rounding in this run, or 0 if it is all float32."""
    found = [0.0]
    for step in (step for ranks in steps for step in ranks):
        seen, records = step.conditions, [*step.weights.values(), *step.buffers.values()]
        types = {record.values.dtype for record in records if record.values}
        names = {seen.low_precision, *(seen.float32_flags.values() if seen.tf32 else ())}
        found += [torch.finfo(t).eps / 2 for t in types if t.is_floating_point and t.itemsize == 2]
        found += [2**-11 if n in ("fp16", "tf32") else 2**-8 for n in names - {"", "ieee"}]
    return max(found)


def between_ranks(steps: Sequence[Sequence[Step]]) -> Precision:
    """Return the limits for a gradient that two tensor-parallel ranks each compute separately.

    GPUs can round it differently on each rank, because of atomic adds or because each process
    autotunes its own kernels.
    """
    seen = (step.conditions for ranks in steps for step in ranks)
    return Precision(any(one.low_precision or one.tf32 for one in seen))


def sizes_of(tensors: View) -> Sizes:
    """Return the RMS and the number of elements of each tensor that rounding can affect.

    That leaves out integer counters, and masks that hold -inf.
    """
    real = {
        n: t
        for n, t in tensors.items()
        if t.dtype and (t.dtype.is_floating_point or t.dtype.is_complex)
    }
    return {name: (t.rms, t.numel) for name, t in real.items() if math.isfinite(t.rms)}


def floored_sizes(sizes: Sizes, precision: Precision) -> dict[str, float]:
    """Return each tensor's RMS, raised if necessary to a minimum share of the overall RMS."""
    whole = pooled_rms(sizes.values())
    return {n: max(size, precision.of(n).least_size * whole) for n, (size, _) in sizes.items()}


def reference_sizes(sizes: Sizes, precision: Precision) -> dict[str, float]:
    """Return `floored_sizes`, except that a tensor that should be zero gets the overall RMS.

    The gradient of an attention key bias, or of a bias before BatchNorm, is a sum of terms that
    cancel. What remains depends on the order of the sum, and scales with the terms.
    """
    whole, floored = pooled_rms(sizes.values()), floored_sizes(sizes, precision)
    zero = precision.zero * whole
    return {name: whole if size < zero else floored[name] for name, (size, _) in sizes.items()}


def for_rounding(
    sizes: Mapping[str, float], rounding: Mapping[str, float], precision: Precision
) -> Tolerances:
    """Derive tolerances from `rounding`, which is how far different rounding moved each tensor.

    A tensor with few elements can round well by luck, so each is assumed to have moved at least as
    far as the median tensor of the same precision.
    """
    errors = {name: relative(rounding.get(name, 0.0), size) for name, size in sizes.items()}
    found = {}
    for limits in {precision.of(name) for name in sizes}:
        names = [name for name in sizes if precision.of(name) == limits]
        typical = statistics.median_low(errors[name] for name in names)
        for name in names:
            tolerance = max(limits.floor, limits.margin * max(errors[name], typical))
            judgeable = tolerance <= limits.cap and math.isfinite(sizes[name])
            found[name] = Tolerance(sizes[name], tolerance, judgeable)
    return found


def gap(one: Whole | None, other: Whole | None) -> float:
    """Return the distance between two tensors, or 0 if one is missing or their shapes differ."""
    if not (one and other) or one == other or one.layout.shape != other.layout.shape:
        return 0.0
    first, second = one.load(), other.load()
    if first is None or second is None or first.shape != second.shape:
        return 0.0
    return distance(first, second)


def calibrated(precision: Precision, values: View, baseline: View, *rounded: View) -> Tolerances:
    """Derive tolerances from how far the `rounded` runs are from `baseline`.

    `values` are the expected tensors. With dropout on, their sizes differ from those in `baseline`,
    and the larger size is used.
    """
    sizes = reference_sizes(sizes_of(baseline), precision)
    moved = {n: max((gap(run.get(n), baseline[n]) for run in rounded), default=0.0) for n in sizes}
    found = for_rounding(sizes, moved, precision)
    if values != baseline:
        for name, size in floored_sizes(sizes_of(values), precision).items():
            known = found.get(name, Tolerance(0.0, precision.of(name).floor))
            found[name] = replace(known, size=max(size, known.size))
    for name, one in found.items():
        allowed = min(one.relative, precision.of(name).cap) * one.size
        if name in values and not values[name].rms > _SIGNAL * allowed:
            found[name] = replace(one, has_signal=False)
    return found


def _resolution(weight: Whole) -> float:
    """Return the size of one rounding error of this weight."""
    dtype = weight.dtype
    return torch.finfo(dtype).eps * weight.rms if dtype and dtype.is_floating_point else 0.0


def beyond_rounding(rounded: Whole, exact: Whole, before: Whole) -> bool:
    """Return whether two updates differ by more than float32 and the weight's rounding explain."""
    explained = FULL_PRECISION.floor * gap(before, exact) + _WEIGHT_ROUNDINGS * _resolution(rounded)
    return gap(rounded, exact) > explained


def calibrated_updates(exact: View, before: View, rounded: View) -> Tolerances:
    """Return tolerances for updates. They are relative to how far each weight should move."""
    moves = {name: (gap(before[name], weight), weight.numel) for name, weight in exact.items()}
    sizes = floored_sizes(moves, Precision())
    sizes = {n: max(size, _UPDATE_ROUNDINGS * _resolution(before[n])) for n, size in sizes.items()}
    return for_rounding(
        sizes, {name: gap(rounded[name], exact[name]) for name in exact}, Precision()
    )


def followed_updates(ranks: Sequence[Step], after: View, before: View) -> Tolerances:
    """Return tolerances for the updates of two optimizers that were given equal gradients.

    A compiled optimizer gets a wider one. It computes Adam's bias correction in float32.
    """
    tolerance, found = FULL_PRECISION.floor, {}
    if any(step.conditions.compiled_update for step in ranks):
        tolerance = COMPILED_UPDATE
    for name, weight in after.items():
        moved = gap(before.get(name), weight)
        size = moved + _WEIGHT_ROUNDINGS * _resolution(weight) / tolerance
        has_signal = moved > _SIGNAL * tolerance * size
        found[name] = Tolerance(size, tolerance, math.isfinite(size), has_signal)
    return found
