"""This module detects ranks that exchange activations.

Hand-written tensor parallelism and pipeline parallelism both do that.
"""

import re
import sys
import traceback
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from ..core import torch_private

# Communication from these files is ignored. model/adapters.py already understands DTensor, FSDP and
# pipelining, and the last pattern matches SyncBatchNorm.
_KNOWN = re.compile(r"torch/distributed/(tensor|fsdp|pipelining)/|torch/nn/modules/_functions")
_FORWARD = re.compile(r"torch/(nn/modules/module|autograd/function)\.py")


class ExchangeWatcher(TorchDispatchMode):
    """This mode looks for communication that carries activations, before the backward pass.

    Communication after the backward pass has begun is ignored, because it reduces gradients. A
    collective on a logged metric is ignored, because a metric has no batch dimension.
    """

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
    """Return whether this is a send or receive, or a collective on a batch in a forward pass."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(2))]
    origin = next((file for file in files if "/torch/" not in file or _KNOWN.search(file)), "")
    if _KNOWN.search(origin):
        return False
    in_forward = any(map(_FORWARD.search, files)) or any(t.grad_fn for t in tensors)
    batched = in_forward and any(tensor.dim() > 1 for tensor in tensors)
    pattern = "send|recv|reduce|gather|scatter|to_?all" if batched else "send|recv"
    return bool(re.search(pattern, operation))
