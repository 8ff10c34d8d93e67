"""How far a tensor is from the expected one, and how far rounding alone could take it."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..result import Comparison, Kind

# Two honest computations round differently, so one may be this many times further off than another.
MARGIN = 4.0
_ZERO = 1e-10  # Far above float64 rounding, and far below float32's.


@dataclass(frozen=True)
class Limits:
    floor: float  # The least allowance.
    cap: float  # Past this allowance a gross fault could hide, so nothing is judged.
    least_size: float  # A tensor's size is at least this share of the RMS of all of its kind.


FULL_PRECISION = Limits(floor=5e-5, cap=0.1, least_size=1e-2)
LOW_PRECISION = Limits(floor=1e-2, cap=0.3, least_size=1e-1)


@dataclass(frozen=True)
class Gauge:
    """The yardstick for one tensor."""

    size: float
    allowance: float
    judgeable: bool


def rms(tensor: Tensor) -> float:
    if tensor.numel() == 0:
        return 0.0
    return float(torch.linalg.vector_norm(_wide(tensor))) / math.sqrt(tensor.numel())


def distance(actual: Tensor, expected: Tensor) -> float:
    return rms(_wide(actual.to(expected.device)) - _wide(expected))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def pooled_rms(sizes: Iterable[tuple[float, int]]) -> float:
    """The RMS over all elements of several tensors, from each one's (RMS, element count)."""
    pairs = list(sizes)
    total = sum(count for _, count in pairs)
    return math.hypot(*(size * math.sqrt(count / total) for size, count in pairs)) if total else 0.0


def floored_sizes(sizes: Mapping[str, tuple[float, int]], limits: Limits) -> dict[str, float]:
    """Each tensor's size, from its (RMS, element count), but never a vanishing share of all."""
    least = limits.least_size * pooled_rms(sizes.values())
    return {name: max(size, least) for name, (size, _) in sizes.items()}


def reference_sizes(
    sizes: Mapping[str, tuple[float, int]], limits: Limits, zero: float = _ZERO
) -> dict[str, float]:
    """`floored_sizes` for tensors in which whatever is under `zero` of the whole is a true zero.

    The gradient of an attention key bias, or of a bias before BatchNorm, is terms that cancel. What
    remains depends on the order of the sum, and scales with the terms, so it takes the size of all.
    """
    whole, floored = pooled_rms(sizes.values()), floored_sizes(sizes, limits)
    return {n: whole if size < zero * whole else floored[n] for n, (size, _) in sizes.items()}


def relative(error: float, size: float) -> float:
    if error == 0:
        return 0.0
    quotient = error / size if size > 0 else math.inf
    return math.inf if math.isnan(quotient) else quotient


def gauges(
    sizes: Mapping[str, float], rounding: Mapping[str, float], limits: Limits
) -> dict[str, Gauge]:
    """Allowances from `rounding`, the calibration's distance from the reference for each tensor.

    A tensor of a few elements can round well by luck, so none gets less than the median.
    """
    errors = {name: relative(rounding[name], size) for name, size in sizes.items()}
    typical = statistics.median_low(errors.values()) if errors else 0.0
    result = {}
    for name, size in sizes.items():
        allowance = max(limits.floor, MARGIN * max(errors[name], typical))
        result[name] = Gauge(size, allowance, allowance <= limits.cap and math.isfinite(size))
    return result


def compare(
    step: int,
    rank: int,
    kind: Kind,
    name: str,
    actual: Tensor | None,
    expected: Tensor | None,
    gauge: Gauge,
) -> Comparison:
    """`None` is a gradient that was never set. It may stand for zeros only on the expected side."""
    error, problem, scale = 0.0, None, None
    judgeable = gauge.judgeable
    if expected is None:
        if actual is not None and bool(actual.any()):
            problem = "is set where None is expected"
    elif actual is None:
        problem = "is None"
    elif actual.shape != expected.shape:
        problem = f"has shape {tuple(actual.shape)} instead of {tuple(expected.shape)}"
    elif math.isfinite(gap := distance(actual, expected)):
        error = relative(gap, gauge.size)
        if error > gauge.allowance:
            scale = _common_factor(actual, expected, gap)
    elif bool(expected.isfinite().all()):
        problem = "is not finite"
    else:
        judgeable = False
    return Comparison(step, rank, kind, name, error, gauge.allowance, judgeable, problem, scale)


def _common_factor(actual: Tensor, expected: Tensor, gap: float) -> float | None:
    """The factor that explains nearly all of the difference, if one does."""
    if actual.numel() < 2 or actual.is_complex():
        return None
    wide, target = _wide(actual.to(expected.device)), _wide(expected)
    if (energy := float((target * target).sum())) == 0:
        return None
    factor = float((wide * target).sum()) / energy
    return factor if distance(wide, factor * target) < 0.05 * gap else None


def compare_names(
    step: int, rank: int, kind: Kind, actual: Iterable[str], expected: Iterable[str]
) -> list[Comparison]:
    """A finding for each tensor that only one side has."""
    have, want = dict.fromkeys(actual), dict.fromkeys(expected)
    problems = {name: "is missing from the record" for name in want if name not in have}
    problems |= {name: "is recorded but not in the model" for name in have if name not in want}
    return [
        Comparison(step, rank, kind, name, 0.0, FULL_PRECISION.floor, problem=problem)
        for name, problem in problems.items()
    ]
