"""A CountSketch: a few numbers whose distances estimate those of the tensors that they stand for.

Each element is added, with a random sign, to a random bin. The bin must not follow from the index
by arithmetic, or an error in one column of a matrix could cancel.
"""

import torch
from torch import Tensor

BINS = 1024
_CHUNK = 2**20


def sketch(tensor: Tensor) -> Tensor:
    """In float64, on the CPU. It draws nothing from torch's own generators."""
    generator = torch.Generator().manual_seed(0)
    sums = torch.zeros(2 * BINS, dtype=torch.float64, device="cpu")
    for chunk in tensor.detach().flatten().split(_CHUNK):
        bins = torch.randint(2 * BINS, chunk.shape, generator=generator, device="cpu")
        sums.index_add_(0, bins, chunk.to("cpu", torch.float64))
    return sums[:BINS] - sums[BINS:]
