"""Noticing ranks that exchange activations, as hand-written tensor or pipeline parallelism does."""

import re
import sys
import traceback
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from ..core import torch_private

# What these communicate says nothing new: the adapters know them, or they are SyncBatchNorm.
_KNOWN = re.compile(r"torch/distributed/(tensor|fsdp|pipelining)/|torch/nn/modules/_functions")


class ExchangeWatcher(TorchDispatchMode):
    """Gradients are reduced once the backward pass has begun, and logged metrics have no batch."""

    supports_higher_order_operators = True
    exchanged = False
    before_backward = True  # The recorder sets this again after each step.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.before_backward &= not torch_private.in_backward()
        if self.before_backward and "c10d" in func.namespace and not _called_by_known_code():
            batched = any(tensor.dim() > 1 for tensor in torch_private.tensors_in(args))
            wanted = "send|recv|reduce|gather|scatter|to_?all" if batched else "send|recv"
            self.exchanged |= bool(re.search(wanted, func.name()))
        return func(*args, **(kwargs or {}))


def _called_by_known_code() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(2)))
    caller = next((file for file in files if "/torch/" not in file or _KNOWN.search(file)), "")
    return bool(_KNOWN.search(caller))
