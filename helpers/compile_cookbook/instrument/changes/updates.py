"""These changes to a job's updates show whether an optimizer averages the ranks' gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...core import patches, torch_private
from ...launch.in_rank.worker import own_rank

_SMALL_LEARNING_RATE = 1e-3


def raise_learning_rates() -> None:
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for group in vars(optimizer).get("param_groups", []):
            if group.get("lr") is not None and group["lr"] < _SMALL_LEARNING_RATE:
                group["lr"] = group["lr"] + _SMALL_LEARNING_RATE

    register_optimizer_step_pre_hook(before_step)


def negate_loss(on_rank: int) -> None:
    is_inside = False  # A torch function mode, or a reentrant checkpoint, calls backward again.

    @patches.around(torch.autograd, "backward", patches.Layer.CHANGE)
    def backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal is_inside
        if is_inside or own_rank() != on_rank:
            return original(tensors, *args, **kwargs)
        is_inside = True
        try:
            original(torch_private.map_tensors(torch.neg, tensors), *args, **kwargs)
        finally:
            is_inside = False
