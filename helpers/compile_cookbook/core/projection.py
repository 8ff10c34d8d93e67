"""Random projections of large tensors, computed with the CountSketch algorithm.

A projection is about 1,000 numbers. The distance between two projections estimates the distance
between their tensors to within a few percent.

Each element gets a random sign, and is added to the bin that its index gives, modulo a prime. That
prime divides no dimension, so a row and a column each spread over the bins. The projection is
linear.
"""

from functools import cache

import torch
from torch import Tensor

_PRIMES = (1021, 1019, 1013, 1009, 997)
_ROWS = 1024  # How many rows are processed at once. A row has one element for each bin.
PROJECTION_BYTES = 8 * max(_PRIMES)


def _signs(shape: tuple[int, ...], seed: int) -> Tensor:
    # This leaves the script's generators untouched.
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.randint(2, shape, generator=generator, device="cpu", dtype=torch.float64) - 1


@cache
def _sign_table(bins: int, device: torch.device) -> Tensor:
    return _signs((_ROWS, bins), 0).to(device)


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten()


def projection(tensor: Tensor) -> Tensor:
    """Return the random projection of `tensor`, in float64 and on the CPU."""
    bins = next(prime for prime in _PRIMES if all(size % prime for size in tensor.shape if size))
    table = _sign_table(bins, tensor.device)
    sums, block = torch.zeros_like(table[0]), torch.empty_like(table)
    for number, chunk in enumerate(_flat(tensor).split(table.numel()), start=1):
        row_count = (chunk.numel() + bins - 1) // bins
        rows = block[:row_count]
        rows.view(-1)[: chunk.numel()] = chunk
        rows.view(-1)[chunk.numel() :] = 0
        # The table repeats from chunk to chunk, so each row gets a sign of its own as well.
        sums += _signs((len(rows),), number).to(table.device) @ rows.mul_(table[: len(rows)])
    return sums.cpu()


def fill_with_signs(tensor: Tensor, size: float, seed: int) -> None:
    """Set every element to `size` or `-size`. The same `seed` gives the same signs."""
    pattern = (size * _signs((_PRIMES[0] * _PRIMES[1] // 8,), seed)).to(tensor.device, tensor.dtype)
    flat = tensor.view(-1) if tensor.is_contiguous() else tensor.new_empty(tensor.numel())
    for chunk in flat.split(pattern.numel()):
        chunk.copy_(pattern[: chunk.numel()])
    if not tensor.is_contiguous():
        tensor.copy_(flat.view(tensor.shape))
