"""Whether a script's tensors are recorded whole or as sketches, and whether the disk has room."""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..core.errors import NoRoom
from ..core.projection import PROJECTION_BYTES
from .model.adapters import LocalParameter

WHOLE_BYTES = 200e6  # A run that would record more than this is sketched.
ALWAYS_WHOLE = 4096  # Elements. A sketch of so few saves nothing.
_SPARE = 20e6


def _run_bytes(sizes: Iterable[int], steps: int) -> int:
    """The first weights, and each step's gradients and new weights."""
    return sum(sizes) * (1 + 2 * steps)


def needs_projections(parameters: Iterable[LocalParameter], steps: int) -> bool:
    """By whole shapes, so that ranks with unequal shards decide alike."""
    sizes = (math.prod(one.layout.shape) * one.weight.element_size() for one in parameters)
    return _run_bytes(sizes, steps) > WHOLE_BYTES


def require_room(
    scratch: Path, parameters: list[LocalParameter], steps: int, ranks: int, *, projected: bool
) -> None:
    """For both runs. Replicas share their files, and so do the two runs' weights."""
    sizes = [math.prod(one.layout.shape) * one.weight.element_size() for one in parameters]
    if projected:
        shards = (ranks if one.layout.shard else 1 for one in parameters)
        sizes = [n * min(size, 2 * PROJECTION_BYTES) for n, size in zip(shards, sizes, strict=True)]
    needed = _run_bytes(sizes, steps) + sum(sizes) * steps + _SPARE
    if needed > (free := shutil.disk_usage(scratch).free):
        raise NoRoom(
            f"Recording {steps} steps of this model takes about {needed / 1e6:,.0f} MB, and "
            f"{scratch.parent} has {free / 1e6:,.0f} MB free."
        )
