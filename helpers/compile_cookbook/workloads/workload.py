"""`Workload`, which describes a model with its data, its loss and its optimizer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import UsageError
from .layers import Patterns, require_valid


def _adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    # foreach is the default on CUDA only. Asking for it makes a CPU run take the same path.
    return torch.optim.AdamW(parameters, lr=3e-3, foreach=True)


@dataclass(frozen=True)
class Workload:
    """A training problem that both the ranks and one process can compute.

    `model()` builds the model. `batch(index, size)` returns `(inputs, targets)` for the micro-batch
    with that number. Both are called with Python's, NumPy's and torch's generators seeded, so they
    may simply draw from them. The loss is `loss(model(inputs), targets)`. If the model does not
    take a dict or tuple of inputs whole, it gets the items by name or by position.

    `layers` names the modules that the pages need in order to divide the model, as in
    `{"blocks": "h", "colwise": "h.*.mlp.up", "rowwise": "h.*.mlp.down"}`.
    """

    model: Callable[[], nn.Module]
    batch: Callable[[int, int], tuple[Any, Any]]
    loss: Callable[[Any, Any], Tensor]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] = _adamw
    batch_size: int = 8
    name: str = "custom"
    heads: int | None = None  # Attention heads, which tensor parallelism must divide.
    blocks: int | None = None  # A pipeline needs one for each stage.
    sequence_length: int | None = None  # Context parallelism must divide this length.
    layers: Patterns = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module):
            raise UsageError(
                "Workload.model must build a new model each time it is called. Pass the class or "
                "a function, such as `lambda: Net(128)`, not an instance."
            )
        for part in ("model", "batch", "loss", "optimizer"):
            if not callable(getattr(self, part)):
                raise UsageError(f"Workload.{part} must be a function.")
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise UsageError(f"Workload.batch_size must be 1 or more, not {self.batch_size!r}.")
        require_valid(self.layers)
