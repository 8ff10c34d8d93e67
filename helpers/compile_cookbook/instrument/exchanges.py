"""Noticing ranks that exchange activations, as hand-written tensor or pipeline parallelism does."""

import re
import sys
import traceback
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from ..core import torch_private

# What these communicate says nothing new: the adapters know them, or they are SyncBatchNorm.
_KNOWN = re.compile(r"torch/distributed/(tensor|fsdp|pipelining)/|torch/nn/modules/_functions")
_FORWARD = re.compile(r"torch/(nn/modules/module|autograd/function)\.py")


class ExchangeWatcher(TorchDispatchMode):
    """Gradients are reduced once the backward pass has begun, and logged metrics have no batch."""

    supports_higher_order_operators = True
    exchanged = sent = routed = False
    before_backward = True  # The recorder sets this again after each step.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.before_backward &= not torch_private.in_backward()
        if self.before_backward and "c10d" in func.namespace:
            found = _carries_activations(func.name(), torch_private.tensors_in(args))
            self.exchanged |= found
            batched = found and any(t.dim() > 1 for t in torch_private.tensors_in(args))
            self.sent |= batched and bool(re.search("send|recv", func.name()))
            self.routed |= batched and bool(re.search("to_?all", func.name()))
        return func(*args, **(kwargs or {}))


def _carries_activations(operation: str, tensors: list[Any]) -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(2))]
    if _KNOWN.search(next((f for f in files if "/torch/" not in f or _KNOWN.search(f)), "")):
        return False
    in_forward = any(map(_FORWARD.search, files)) or any(t.grad_fn for t in tensors)
    batched = in_forward and any(tensor.dim() > 1 for tensor in tensors)
    return bool(re.search("send|recv" + "|reduce|gather|scatter|to_?all" * batched, operation))
