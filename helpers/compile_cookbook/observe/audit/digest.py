"""Telling whether two tensors hold the same values, without keeping either."""

import hashlib

import torch
from torch import Tensor

from ...core.store import raw_bytes
from ..adapters import has_values, local

_SAMPLE = 4096


def digest(tensor: Tensor) -> str | None:
    """Of this rank's values: a sample of them, and their sum. None where they cannot be read."""
    values = local(tensor.detach())
    readable = type(values) is Tensor and values.layout == torch.strided and not values.is_nested
    if not readable or values.is_quantized or not values.numel():
        return None
    try:
        if not has_values(values):
            return None
    except RuntimeError:  # Inside vmap, a tensor has no storage.
        return None
    flat = values.flatten()
    sample = flat[:: max(1, flat.numel() // _SAMPLE)]
    total = flat.sum() if flat.element_size() > 1 or not flat.is_floating_point() else sample[:1]
    return hashlib.sha256(bytes(raw_bytes(sample)) + bytes(raw_bytes(total))).hexdigest()
