"""A digest shows whether two tensors hold the same values, without keeping either tensor."""

import hashlib

import torch
from torch import Tensor, nn

from ...core import torch_private
from ...core.store import raw_bytes
from ..model.adapters import has_values, local

_SAMPLE = 4096


def _flat(tensor: Tensor) -> Tensor | None:
    """Return this rank's values in one dimension, or None if they cannot be read."""
    if nn.parameter.is_lazy(tensor) or torch_private.is_being_traced():
        return None
    values = local(tensor.detach())
    readable = type(values) is Tensor and values.layout == torch.strided and not values.is_nested
    usable = readable and not values.is_quantized and values.numel() and has_values(values)
    return values.flatten() if usable else None


def _sample(flat: Tensor) -> Tensor:
    return flat[:: max(1, flat.numel() // _SAMPLE)]


def digest(tensor: Tensor) -> str | None:
    """Hash a sample of this rank's values and their sum. Return None if they cannot be read."""
    if (flat := _flat(tensor)) is None:
        return None
    total = flat.sum() if flat.element_size() > 1 or not flat.is_floating_point() else flat[:1]
    return hashlib.sha256(bytes(raw_bytes(_sample(flat))) + bytes(raw_bytes(total))).hexdigest()


def weights_digest(tensor: Tensor) -> str | None:
    """Hash a sample of the weights in a way that survives a cast or a move to another device.

    Return None if they cannot be read or are constant, since unrelated models may share a constant.
    """
    if (flat := _flat(tensor)) is None or not flat.is_floating_point():
        return None
    sample = _sample(flat).to("cpu", torch.bfloat16)
    return None if (sample == sample[0]).all() else hashlib.sha256(raw_bytes(sample)).hexdigest()
