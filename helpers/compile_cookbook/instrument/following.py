"""This module overwrites a run's gradients and weights with those that another run recorded."""

import math
import zlib
from collections.abc import Mapping

from torch import Tensor

from ..core.projection import fill_with_signs
from ..core.recording import Projected, Table, TensorRecord
from .model.adapters import LocalParameter


def _if_different(own: TensorRecord, theirs: TensorRecord | None) -> Tensor | None:
    """Return the other run's values if they need to be copied, and otherwise None.

    They are copied if they were recorded in full, have the right shape and differ from this run's.
    """
    if theirs and theirs.values and theirs.values != own.values:
        fits = theirs.layout.local_shape == own.layout.local_shape
        return theirs.values.load() if fits and not isinstance(theirs.values, Projected) else None
    return None


def take_gradients(
    parameters: Mapping[str, LocalParameter], own: Table, theirs: Table, step: int
) -> None:
    """Replace this run's gradients with those in `theirs`.

    A gradient that was recorded as a random projection cannot be restored. It is replaced by a
    substitute gradient, which has random signs and the same root mean square.
    """
    for name, local in parameters.items():
        if (gradient := local.gradient()) is None or (record := theirs.get(name)) is None:
            continue
        if isinstance(record.values, Projected):
            if gradient.is_sparse:
                local.parameter.grad = gradient = gradient.coalesce()
                gradient = gradient.values()
            if math.isfinite(record.values.rms):
                fill_with_signs(gradient, record.values.rms, zlib.crc32(f"{name} {step}".encode()))
        elif (values := _if_different(own[name], record)) is not None and gradient.is_sparse:
            local.parameter.grad = values.to(gradient.device).to_sparse(gradient.sparse_dim())
        elif values is not None:
            gradient.copy_(values.view(gradient.shape))
        local.after_gradient_write(gradient)


def take_weights(parameters: Mapping[str, LocalParameter], own: Table, theirs: Table) -> None:
    """Replace this run's weights with those in `theirs`, where those were recorded in full."""
    for name, local in parameters.items():
        if (values := _if_different(own[name], theirs.get(name))) is not None:
            local.weight.copy_(values.view(local.weight.shape))
            local.after_write()
