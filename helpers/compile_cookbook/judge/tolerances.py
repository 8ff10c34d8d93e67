"""How far rounding alone can take each tensor."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..core.recording import Step
from .assemble import Whole
from .measure import Tolerance, distance, pooled_rms, relative

# Two honest computations round differently, so one may be this many times further off than another.
MARGIN = 4.0
# An update smaller than this many roundings of its weight is measured against that many instead.
_UPDATE_ROUNDINGS = 64
_WEIGHT_ROUNDINGS = 2  # Between two optimizers that had the same gradients.
_SAME_KERNELS = {"eager", "aot_eager"}  # Any other backend makes kernels that round elsewhere.

Sizes = Mapping[str, tuple[float, int]]  # Each tensor's RMS and number of elements.
View = Mapping[str, Whole]
Tolerances = dict[str, Tolerance]


@dataclass(frozen=True)
class Limits:
    floor: float  # The least tolerance.
    cap: float  # Past this tolerance a gross fault could hide, so nothing is judged.
    least_size: float  # A tensor's size is at least this share of the RMS of all of its kind.
    margin: float = MARGIN


FULL_PRECISION = Limits(floor=5e-5, cap=0.1, least_size=1e-2)
LOW_PRECISION = Limits(floor=1e-2, cap=0.3, least_size=1e-1)


@dataclass(frozen=True)
class Precision:
    """Which limits apply to which tensor. A float32 tensor keeps its own beside a bf16 one."""

    all_low: bool = False
    low_names: frozenset[str] = frozenset()
    full: Limits = FULL_PRECISION
    low: Limits = LOW_PRECISION
    zero: float = 1e-10  # Under this share of the whole, an expected tensor is a true zero.

    def of(self, name: str) -> Limits:
        return self.low if self.all_low or name in self.low_names else self.full


def makes_kernels(steps: Sequence[Sequence[Step]]) -> bool:
    return any(not set(s.conditions.backends) <= _SAME_KERNELS for ranks in steps for s in ranks)


def against_eager(steps: Sequence[Sequence[Step]]) -> Precision:
    """For a run that is compared with another. No tensor is low until a calibration says so.

    That calibration moves each value by up to two roundings, so its margin is half the usual one.
    """
    full = replace(FULL_PRECISION, floor=2e-4) if makes_kernels(steps) else FULL_PRECISION
    low = replace(LOW_PRECISION, floor=max(full.floor, coarsest_rounding(steps)), margin=MARGIN / 2)
    return Precision(full=full, low=low, zero=1e-5)


def coarsest_rounding(steps: Sequence[Sequence[Step]]) -> float:
    """The most that one rounding changes a value by, as a share of it. 0 for a float32 run."""
    found = [0.0]
    for step in (step for ranks in steps for step in ranks):
        seen, records = step.conditions, [*step.weights.values(), *step.buffers.values()]
        types = {record.values.dtype for record in records if record.values}
        names = {seen.low_precision, *(seen.float32_flags.values() if seen.tf32 else ())}
        found += [torch.finfo(t).eps / 2 for t in types if t.is_floating_point and t.itemsize == 2]
        found += [2**-11 if n in ("fp16", "tf32") else 2**-8 for n in names - {"", "ieee"}]
    return max(found)


def between_ranks(steps: Sequence[Sequence[Step]]) -> Precision:
    """For a gradient that two tensor-parallel ranks of a script each compute for themselves.

    A GPU can round it differently on each: by atomic adds, or by kernels tuned in each process.
    """
    seen = (step.conditions for ranks in steps for step in ranks)
    return Precision(any(one.low_precision or one.tf32 for one in seen))


def sizes_of(tensors: View) -> Sizes:
    """Of the tensors that rounding can touch: not counters, and not masks that hold -inf."""
    real = {
        n: t
        for n, t in tensors.items()
        if t.dtype and (t.dtype.is_floating_point or t.dtype.is_complex)
    }
    return {name: (t.rms, t.numel) for name, t in real.items() if math.isfinite(t.rms)}


def floored_sizes(sizes: Sizes, precision: Precision) -> dict[str, float]:
    """Each tensor's RMS, but never a vanishing share of all."""
    whole = pooled_rms(sizes.values())
    return {n: max(size, precision.of(n).least_size * whole) for n, (size, _) in sizes.items()}


def reference_sizes(sizes: Sizes, precision: Precision) -> dict[str, float]:
    """`floored_sizes`, except that a true zero takes the size of all.

    The gradient of an attention key bias, or of a bias before BatchNorm, is terms that cancel. What
    remains depends on the order of the sum, and scales with the terms.
    """
    whole, floored = pooled_rms(sizes.values()), floored_sizes(sizes, precision)
    zero = precision.zero * whole
    return {name: whole if size < zero else floored[name] for name, (size, _) in sizes.items()}


def for_rounding(
    sizes: Mapping[str, float], rounding: Mapping[str, float], precision: Precision
) -> Tolerances:
    """`rounding` is how far each tensor moved when it was merely rounded in another way.

    A tensor of a few elements can round well by luck, so none gets less than the median of those
    at its precision.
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
    """Their distance, or 0 where there is none to measure."""
    if not (one and other) or one == other or one.layout.shape != other.layout.shape:
        return 0.0
    first, second = one.load(), other.load()
    if first is None or second is None or first.shape != second.shape:
        return 0.0
    return distance(first, second)


def calibrated(precision: Precision, values: View, baseline: View, *rounded: View) -> Tolerances:
    """`rounded` are `baseline` with other rounding. With dropout on, `values` have other sizes."""
    sizes = reference_sizes(sizes_of(baseline), precision)
    moved = {n: max((gap(run.get(n), baseline[n]) for run in rounded), default=0.0) for n in sizes}
    found = for_rounding(sizes, moved, precision)
    for name, size in floored_sizes(
        sizes_of(values if values != baseline else {}), precision
    ).items():
        known = found.get(name, Tolerance(0.0, precision.of(name).floor))
        found[name] = replace(known, size=max(size, known.size))
    return found


def _resolution(weight: Whole) -> float:
    dtype = weight.dtype
    return torch.finfo(dtype).eps * weight.rms if dtype and dtype.is_floating_point else 0.0


def calibrated_updates(exact: View, before: View, rounded: View) -> Tolerances:
    """An update's size is how far the weight should move."""
    moves = {name: (gap(before[name], weight), weight.numel) for name, weight in exact.items()}
    sizes = floored_sizes(moves, Precision())
    sizes = {n: max(size, _UPDATE_ROUNDINGS * _resolution(before[n])) for n, size in sizes.items()}
    return for_rounding(
        sizes, {name: gap(rounded[name], exact[name]) for name in exact}, Precision()
    )


def followed_updates(ranks: Sequence[Step], after: View, before: View) -> Tolerances:
    """For two optimizers with equal gradients.

    A compiled one works out Adam's bias correction in float32, and may use bf16, as Muon does.
    """
    tolerance, found = FULL_PRECISION.floor, {}
    if any(step.conditions.compiled_update for step in ranks):
        tolerance = 5e-2 if any(step.conditions.low_precision_update for step in ranks) else 1e-3
    for name, weight in after.items():
        size = gap(before.get(name), weight) + _WEIGHT_ROUNDINGS * _resolution(weight) / tolerance
        found[name] = Tolerance(size, tolerance, math.isfinite(size))
    return found
