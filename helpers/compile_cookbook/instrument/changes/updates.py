"""These changes to a job's updates and weights bring out what its first steps would hide."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...core import patches, torch_private
from ...core.nudging import is_near_zero, usual_size
from ...core.projection import fill_with_signs
from ...launch.in_rank.worker import own_rank
from ..model.adapters import has_values
from ..recorder import OpenStep, Recorder

_SMALL_LEARNING_RATE = 1e-3


def raise_learning_rates() -> None:
    @torch.compiler.disable
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for group in vars(optimizer).get("param_groups", []):
            if group.get("lr") is not None and group["lr"] < _SMALL_LEARNING_RATE:
                group["lr"] = group["lr"] + _SMALL_LEARNING_RATE

    register_optimizer_step_pre_hook(before_step)


def nudge_after_first_step(recorder: Recorder) -> None:
    """Move the weights that start at zero, such as gates, heads and LoRA's B.

    They multiply the gradients of the layers before them by zero. The new values depend only on a
    parameter's name and shard, so all replicas and both runs get the same ones.
    """

    seen: set[str] = set()  # A second model becomes known when its own optimizer first steps.

    def nudge(step: OpenStep) -> None:
        new = {name: local for name, local in step.parameters.items() if name not in seen}
        seen.update(new)
        for name, local in new.items():
            weight, shape = local.weight, local.layout.shape
            is_trained = local.parameter.requires_grad and weight.is_floating_point()
            if not (is_trained and weight.numel() and has_values(weight)):
                continue
            if is_near_zero(name, shape, float(weight.abs().max())):
                seed = zlib.crc32(f"{name} {local.layout.shard}".encode())
                fill_with_signs(weight, usual_size(shape), seed)
                local.after_write()

    recorder.on_updated.append(nudge)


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
