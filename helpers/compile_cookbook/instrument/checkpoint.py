"""This module loads a run's checkpoint into the plain model, which has no wrappers."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..core.formats.results import CheckpointFault, Remark


def try_loading(plain: nn.Module, state: Mapping[str, Tensor]) -> Remark | None:
    """Load `state` into `plain` and return None, or return the reason why it does not load.

    DTensors are not gathered or loaded, because gloo cannot gather them on a GPU. Their shards are
    recorded instead, and the judge package joins them.
    """
    expected = plain.state_dict()
    missing, extra = expected.keys() - state.keys(), [key for key in state if key not in expected]
    if missing or extra:
        return Remark(CheckpointFault.KEYS, missing=len(missing), total=len(expected), extra=extra)
    for key, tensor in expected.items():
        if isinstance(tensor, Tensor) and state[key].shape != tensor.shape:
            have, want = tuple(state[key].shape), tuple(tensor.shape)
            return Remark(CheckpointFault.SHAPE, name=key, have=have, want=want)
    tied: dict[int, Tensor] = {}
    for key, parameter in plain.named_parameters(remove_duplicate=False):
        shard = saved.to_local() if isinstance(saved := state.get(key), DTensor) else None
        if shard is not None and not torch.equal(tied.setdefault(id(parameter), shard), shard):
            return Remark(CheckpointFault.VALUES, name=key)
    plain.load_state_dict(expected | {k: v for k, v in state.items() if not isinstance(v, DTensor)})
    return None
