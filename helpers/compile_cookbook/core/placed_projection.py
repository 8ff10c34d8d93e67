"""A random projection that takes each element by its index in the whole tensor.

It is a CountSketch, as in projection.py, but its result does not depend on how the tensor is
sharded: the projections of the shards add up to that of the whole. That makes it slower.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .topology import Layout

_BINS = 1021
_CHUNK = 2**20
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it spreads neighbouring indices far apart.


def _signs(indices: NDArray[np.int64]) -> NDArray[np.float64]:
    mixed = (indices + 1).astype(np.uint64) * _ODD
    mixed = (mixed ^ (mixed >> np.uint64(31))) * _ODD
    return 1.0 - 2.0 * (mixed >> np.uint64(63))


def _chunks(values: Tensor, layout: Layout) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
    """Yield pieces of the shard, each with its elements' indices in the flattened whole tensor."""
    shape = layout.shape if layout.shard and not layout.flat else (math.prod(layout.shape),)
    shard = layout.shard or ((range(shape[0]),),)
    rest = np.zeros(1, np.int64)  # These are the offsets within one index of the first dimension.
    for size, ranges in zip(shape[1:], shard[1:], strict=True):
        own = np.concatenate([np.arange(one.start, one.stop) for one in ranges])
        rest = (rest[:, None] * size + own).ravel()
    rows, done = values.reshape(-1, len(rest)), 0
    for held in shard[0]:
        for start in range(held.start, held.stop, most := max(1, _CHUNK // len(rest))):
            first = np.arange(start, min(start + most, held.stop)) * math.prod(shape[1:])
            yield (first[:, None] + rest).ravel(), rows[done : done + len(first)]
            done += len(first)


def placed_projection(values: Tensor, layout: Layout) -> NDArray[np.float64]:
    """Project this rank's shard. The result's norm estimates the norm of the shard."""
    values = values.detach()
    values = values if values.layout == torch.strided else values.to_dense()
    if values.is_complex():
        values = values.real + values.imag
    bins = max(1, min(_BINS, math.prod(layout.shape)))
    sums = np.zeros(bins)
    for indices, chunk in _chunks(values, layout) if values.numel() else ():
        numbers = chunk.to("cpu", torch.float64).numpy().ravel()
        sums += np.bincount(indices % bins, numbers * _signs(indices), bins)
    return sums
