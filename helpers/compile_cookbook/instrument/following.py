"""Giving a run the gradients and the weights of the run that it follows."""

import math
import zlib
from collections.abc import Mapping

from torch import Tensor

from ..core.projection import fill_with_signs
from ..core.recording import Projected, Table, TensorRecord
from .model.adapters import LocalParameter


def _if_different(own: TensorRecord, theirs: TensorRecord | None) -> Tensor | None:
    """The other run's values, if they were kept whole, fit, and are not already this run's."""
    if theirs and theirs.values and theirs.values != own.values:
        fits = theirs.layout.local_shape == own.layout.local_shape
        return theirs.values.load() if fits and not isinstance(theirs.values, Projected) else None
    return None


def take_gradients(
    parameters: Mapping[str, LocalParameter], own: Table, theirs: Table, step: int
) -> None:
    """For a sketch there is a stand-in: random signs, at the size of the gradient that it had."""
    for name, one in parameters.items():
        if (gradient := one.gradient()) is None or (record := theirs.get(name)) is None:
            continue
        if isinstance(record.values, Projected):
            if gradient.is_sparse:
                one.parameter.grad = gradient = gradient.coalesce()
                gradient = gradient.values()
            if math.isfinite(record.values.rms):
                fill_with_signs(gradient, record.values.rms, zlib.crc32(f"{name} {step}".encode()))
        elif (values := _if_different(own[name], record)) is not None and gradient.is_sparse:
            one.parameter.grad = values.to(gradient.device).to_sparse(gradient.sparse_dim())
        elif values is not None:
            gradient.copy_(values.view(gradient.shape))


def take_weights(parameters: Mapping[str, LocalParameter], own: Table, theirs: Table) -> None:
    for name, one in parameters.items():
        if (values := _if_different(own[name], theirs.get(name))) is not None:
            one.weight.copy_(values.view(one.weight.shape))
            one.after_write()
