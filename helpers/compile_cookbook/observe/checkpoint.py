"""Whether a saved state loads into the plain model, and gives it the trained weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from . import structure
from .store import Stored

LOADS = "loads into the plain model, with the trained weights"


def try_loading(plain: nn.Module, state: Mapping[str, Tensor], trained: dict[str, Stored]) -> str:
    expected = plain.state_dict()
    missing, extra = (
        [k for k in a if k not in b] for a, b in ((expected, state), (state, expected))
    )
    if missing or extra:
        found = f", and it has {extra[0]}" if extra else ""
        lacks = f"{len(missing)} of {len(expected)} keys are missing"
        return f"does not load into the plain model: {lacks}{found}"
    for key, tensor in expected.items():
        if isinstance(tensor, Tensor) and state[key].shape != tensor.shape:
            shapes = f"{tuple(state[key].shape)} instead of {tuple(tensor.shape)}"
            return f"does not load into the plain model: {key} has shape {shapes}"
    plain.load_state_dict(state)
    for name, parameter in structure.parameters(plain).items():
        if name not in trained or not torch.equal(parameter, trained[name].load()):
            return f"has the plain model's keys, but {name} is not the trained weight"
    return LOADS
