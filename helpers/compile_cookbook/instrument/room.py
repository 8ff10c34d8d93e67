"""This module chooses between whole tensors and random projections, and checks the disk space."""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..core.errors import NoRoom
from ..core.projection import PROJECTION_BYTES
from .model.adapters import LocalParameter

# A run that would record more bytes than this records random projections instead.
WHOLE_BYTES = 200e6
# A tensor with at most this many elements is always recorded whole, because a random projection of
# it would save no space.
ALWAYS_WHOLE = 4096
_SPARE_BYTES = 20e6


def _run_bytes(sizes: Iterable[int], steps: int) -> int:
    """Return the size of the initial weights, plus each step's gradients and new weights."""
    return sum(sizes) * (1 + 2 * steps)


def needs_projections(parameters: Iterable[LocalParameter], steps: int) -> bool:
    """Return whether the run is too large to record whole.

    This uses the unsharded shapes, so that ranks with unequal shards make the same decision.
    """
    sizes = (math.prod(one.layout.shape) * one.weight.element_size() for one in parameters)
    return _run_bytes(sizes, steps) > WHOLE_BYTES


def require_room(
    scratch: Path, parameters: list[LocalParameter], steps: int, ranks: int, *, projected: bool
) -> None:
    """Raise `NoRoom` unless the disk can hold both the eager run and the compiled run.

    Equal tensors share a file, so replicas count once, and so do the weights of the two runs.
    """
    sizes = [math.prod(one.layout.shape) * one.weight.element_size() for one in parameters]
    if projected:
        shards = (ranks if one.layout.shard else 1 for one in parameters)
        sizes = [n * min(size, 2 * PROJECTION_BYTES) for n, size in zip(shards, sizes, strict=True)]
    needed = _run_bytes(sizes, steps) + sum(sizes) * steps + _SPARE_BYTES
    if needed > (free := shutil.disk_usage(scratch).free):
        raise NoRoom(
            f"Recording {steps} steps of this model takes about {needed / 1e6:,.0f} MB, and "
            f"{scratch.parent} has {free / 1e6:,.0f} MB free."
        )
