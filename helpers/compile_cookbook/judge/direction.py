"""Finding an update that goes the wrong way, although it is within the rounding of its weight.

A 16-bit weight often moves by one rounding error or less in a step, which any tolerance for its
value must allow. Rounding errors do not systematically oppose the update, so its direction can
still be judged.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..core.formats.results import Comparison, Problem
from ..core.recording import Table
from .assemble import Whole, assemble, seen_from
from .tolerances import FULL_PRECISION

_ENOUGH_ELEMENTS = 16


def is_reversed(have: np.ndarray, want: np.ndarray) -> bool:
    """Return whether `have` opposes `want`, by more than chance could explain."""
    moved = np.count_nonzero(have * want)
    if moved < _ENOUGH_ELEMENTS:
        return False
    cosine = float(have @ want) / float(np.linalg.norm(have) * np.linalg.norm(want))
    return cosine < -min(0.9, max(0.5, 4 / math.sqrt(moved)))


def _flat(tensor: Whole | None) -> np.ndarray | None:
    values = tensor.load() if tensor and tensor.covered else None
    return None if values is None else values.detach().double().cpu().flatten().numpy()


def wrong_directions(
    number: int, have: Sequence[Table], want: Sequence[Table], before: Sequence[Table]
) -> Iterator[Comparison]:
    """Yield a failure for each 16-bit weight that moved the wrong way, or did not move at all."""
    tables = list(map(assemble, (have, want, before)))
    for name, copies in tables[0].items():
        for copy in copies:
            if not (copy.dtype and copy.dtype.is_floating_point and copy.dtype.itemsize == 2):
                continue
            rank = copy.ranks[0]
            others = (
                seen_from(rank, {name: t[name]})[name] if name in t else None for t in tables[1:]
            )
            expected, start = others
            if copy == expected:
                continue
            own, right, old = map(_flat, (copy, expected, start))
            if (
                own is None
                or right is None
                or old is None
                or not own.shape == right.shape == old.shape
            ):
                continue
            is_lost = np.count_nonzero(right - old) >= _ENOUGH_ELEMENTS and not (own - old).any()
            if is_lost or is_reversed(own - old, right - old):
                what = Problem.LOST if is_lost else Problem.REVERSED
                yield Comparison(
                    number, rank, "update", name, 0.0, FULL_PRECISION.floor, problem=what
                )
