"""A CountSketch: a few numbers whose distances estimate those of the tensors that they stand for.

Each element gets a random sign, and is added to the bin that its index gives, modulo a prime. That
prime divides no dimension, so a row and a column each spread over the bins. The sketch is linear,
and with about 1,000 bins it gives the size of any difference to within a few percent.
"""

from functools import cache

import torch
from torch import Tensor

_PRIMES = (1021, 1019, 1013, 1009, 997)
_ROWS = 1024  # Of as many elements as there are bins, taken at once.
PROJECTION_BYTES = 8 * max(_PRIMES)


def _signs(shape: tuple[int, ...], seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)  # Not one of the script's.
    return 2 * torch.randint(2, shape, generator=generator, device="cpu", dtype=torch.float64) - 1


@cache
def _table(bins: int, device: torch.device) -> Tensor:
    return _signs((_ROWS, bins), 0).to(device)


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).flatten()


def projection(tensor: Tensor) -> Tensor:
    """In float64, on the CPU."""
    bins = next(prime for prime in _PRIMES if all(size % prime for size in tensor.shape if size))
    table = _table(bins, tensor.device)
    sums, block = torch.zeros_like(table[0]), torch.empty_like(table)
    for number, chunk in enumerate(_flat(tensor).split(table.numel()), start=1):
        rows = block[: -(-chunk.numel() // bins)]
        rows.view(-1)[: chunk.numel()] = chunk
        rows.view(-1)[chunk.numel() :] = 0
        # The table repeats from chunk to chunk, so each row gets a sign of its own as well.
        sums += _signs((len(rows),), number).to(table.device) @ rows.mul_(table[: len(rows)])
    return sums.cpu()


def fill_with_signs(tensor: Tensor, size: float, seed: int) -> None:
    """Make every element `size` or its negative, in the same way wherever `seed` is the same."""
    pattern = (size * _signs((_PRIMES[0] * _PRIMES[1] // 8,), seed)).to(tensor.device, tensor.dtype)
    flat = tensor.view(-1) if tensor.is_contiguous() else tensor.new_empty(tensor.numel())
    for chunk in flat.split(pattern.numel()):
        chunk.copy_(pattern[: chunk.numel()])
    if not tensor.is_contiguous():
        tensor.copy_(flat.view(tensor.shape))
