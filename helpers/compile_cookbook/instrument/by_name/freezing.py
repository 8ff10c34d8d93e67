"""This module keeps a run's weights where they are, and varies how its gradients are clipped."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...core import patches
from ...core.by_name import FORCED_NORM, Clipping, clipping_in
from ...core.system.paths import current_line
from ...core.training import Rounds
from ..rank import Rank

_NO_LIMIT = 1e30


def stop_updates() -> None:
    """The gradients are cleared once they are recorded. A rate of 0 stops weight decay too."""
    rates: dict[int, list[Any]] = {}

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        groups = vars(optimizer).get("param_groups", [])
        rates.setdefault(id(optimizer), [group.get("lr") for group in groups])
        for group in (group for group in groups if group.get("lr") is not None):
            group["lr"] = group["lr"] * 0

    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        groups = vars(optimizer).get("param_groups", [])
        for group, rate in zip(groups, rates.pop(id(optimizer), []), strict=False):
            if rate is not None:
                group["lr"] = rate

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)


def vary_clipping(rank: Rank, rounds: Rounds) -> None:
    def clip(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call, steps = inspect.signature(original).bind(*args, **kwargs), len(rank.recorder.losses)
        rank.operations.clip_line = current_line()
        clipping = clipping_in(rounds.of_step[min(steps, len(rounds.of_step) - 1)])
        if clipping is not Clipping.AS_WRITTEN and 0 < call.arguments["max_norm"] < _NO_LIMIT:
            call.arguments["max_norm"] = FORCED_NORM if clipping is Clipping.FORCED else _NO_LIMIT
        return original(*call.args, **call.kwargs)

    layer = patches.Layer.CHANGE
    patches.around(nn.utils.clip_grad, "_clip_grads_with_norm_", layer)(clip)
    patches.around(nn.utils, "clip_grads_with_norm_", layer)(clip)
    patches.around(FSDP, "clip_grad_norm_", layer)(clip)
