"""This module reduces a tensor to a `Summary`, which is small enough to record for every call."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ..core.observations import Summary
from ..core.projection import projection
from .model.adapters import has_values, local

_MOST_NUMBERS = 1024
# Masks hold values such as the dtype's minimum, which would drown all others. They count as
# infinite.
_HUGE = 1e8


def readable(tensor: Tensor) -> Tensor | None:
    """Return this rank's values as a plain tensor, or None if they cannot be read."""
    if nn.parameter.is_lazy(tensor):
        return None
    values = local(tensor.detach())
    if isinstance(values, AsyncCollectiveTensor):
        values = values.wait()
    is_plain = type(values) is Tensor and values.layout == torch.strided
    if not is_plain or values.is_nested or values.is_quantized:
        return None
    if not ((values.is_cpu or values.is_cuda) and values.numel() and has_values(values)):
        return None
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _eps(values: Tensor) -> float:
    return torch.finfo(values.dtype).eps if values.is_floating_point() else 0.0


def sample(values: Tensor) -> Summary:
    """Summarise a tensor by evenly spaced elements. The cost does not depend on its size."""
    picked = values
    if (numel := values.numel()) > _MOST_NUMBERS:
        # The stride is odd, so that it does not stay in one column of a matrix.
        indices = torch.arange(0, numel, (1 + numel // _MOST_NUMBERS) | 1, device=values.device)
        picked = values.view(-1)[indices] if values.is_contiguous() else values.take(indices)
    numbers = picked.to("cpu", torch.float64).numpy().ravel()
    is_finite = np.abs(numbers) < (_HUGE if _eps(values) else math.inf)
    data = np.where(is_finite, numbers, 0.0).tobytes()
    return Summary(tuple(values.shape), _eps(values), data, int((~is_finite).sum()))


def whole(values: Tensor) -> Summary:
    """Summarise a tensor so that every element has an effect."""
    if values.numel() <= _MOST_NUMBERS:
        return sample(values)
    sums, not_finite = projection(values), 0
    if _eps(values) and not float(sums.abs().max()) < _HUGE:
        is_finite = values.float().abs() < _HUGE
        sums, not_finite = projection(values.float().where(is_finite, 0)), int((~is_finite).sum())
    numbers = sums * math.sqrt(sums.numel() / values.numel())  # This keeps the RMS.
    return Summary(tuple(values.shape), _eps(values), numbers.numpy().tobytes(), not_finite)
