"""How far a tensor is from the expected one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.formats.results import Comparison, Kind, Problem


@dataclass(frozen=True)
class Tolerance:
    """A tensor may be off by `relative` times `size`."""

    size: float
    relative: float
    judgeable: bool = True
    has_signal: bool = True  # A wholly wrong tensor would be well outside this tolerance.


def rms(tensor: Tensor) -> float:
    """Return the root mean square (RMS) of the elements, computed in double precision."""
    if tensor.numel() == 0:
        return 0.0
    return float(torch.linalg.vector_norm(_as_double(tensor))) / math.sqrt(tensor.numel())


def distance(actual: Tensor, expected: Tensor) -> float:
    return rms(_as_double(actual.to(expected.device)) - _as_double(expected))


def _as_double(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def pooled_rms(sizes: Iterable[tuple[float, int]]) -> float:
    """The RMS over all elements of several tensors, from each one's (RMS, element count)."""
    pairs = list(sizes)
    total = sum(count for _, count in pairs)
    return math.hypot(*(size * math.sqrt(count / total) for size, count in pairs)) if total else 0.0


def relative(error: float, size: float) -> float:
    if error == 0:
        return 0.0
    quotient = error / size if size > 0 else math.inf
    return math.inf if math.isnan(quotient) else quotient


def compare(
    step: int,
    rank: int,
    kind: Kind,
    name: str,
    actual: Tensor | None,
    expected: Tensor | None,
    tolerance: Tolerance,
) -> Comparison:
    """Compare one tensor with the expected one.

    None stands for a gradient that was never set. Zeros are accepted where None is expected, but
    None is not accepted where zeros are expected.
    """
    problem: str | None = None
    error, scale = 0.0, None
    judgeable = tolerance.judgeable
    if expected is None:
        if actual is not None and bool(actual.any()):
            problem = Problem.NOT_NONE
    elif actual is None:
        problem = Problem.NONE
    elif actual.shape != expected.shape:
        problem = f"has shape {tuple(actual.shape)} instead of {tuple(expected.shape)}"
    elif math.isfinite(gap := distance(actual, expected)):
        error = relative(gap, tolerance.size)
        if error > tolerance.relative:
            scale = _common_factor(actual, expected, gap)
    elif bool(expected.isfinite().all()):
        problem = Problem.NOT_FINITE
    else:
        judgeable = False
    has_signal = tolerance.has_signal and expected is not None
    return Comparison(
        step, rank, kind, name, error, tolerance.relative, judgeable, problem, scale, has_signal
    )


def best_factor(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """Return the factor that takes `expected` closest to `actual`, and their unscaled distance."""
    wide, target = _as_double(actual.to(expected.device)), _as_double(expected)
    along = (wide * target.conj()).sum().real / target.abs().square().sum()
    return float(along), rms(wide - target)


def _common_factor(actual: Tensor, expected: Tensor, gap: float) -> float | None:
    """The factor that explains nearly all of the difference, if one does."""
    if actual.numel() < 2 or actual.is_complex():
        return None
    factor, _ = best_factor(actual, expected)
    return factor if distance(actual, factor * _as_double(expected)) < 0.05 * gap else None
