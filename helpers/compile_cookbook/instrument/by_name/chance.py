"""This module removes what makes a sample's gradient depend on its place in a batch.

That is dropout, BatchNorm's statistics, and the random numbers that the training loop draws.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core import patches
from ...core.seeding import seeded
from ..rank import Rank

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_UNIFORM = ("rand", "rand_like", "uniform", "uniform_")
_NORMAL = ("randn", "randn_like", "normal", "normal_")
_INTEGER = ("randint", "randint_like", "random_")
_FIRST, _GOLDEN = 0.37, 0.6180339887


def turn_off_dropout_and_batch_statistics(rank: Rank) -> None:
    layer = patches.Layer.CHANGE

    def note_dropout(rate: float) -> None:
        if rate:
            rank.operations.held.add("dropout")
            rank.operations.dropout_rates.add(rate)

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        note_dropout(p if training else 0.0)
        return input

    for name in _DROPOUTS:
        patches.replace(F, name, dropout, layer)

    @patches.around(F, "scaled_dot_product_attention", layer)
    def attention(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        note_dropout(args[4] if args[4:] else kwargs.pop("dropout_p", 0.0))
        return original(*args[:4], *([0.0, *args[5:]] if args[4:] else []), **kwargs)

    @patches.around(F, "batch_norm", layer)
    def batch_norm(
        original: Callable[..., Tensor],
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training:
            rank.operations.held.add("BatchNorm's statistics")
            like = next(one for one in (running_mean, weight, input) if one is not None)
            running_mean, running_var = like.new_zeros(input.size(1)), like.new_ones(input.size(1))
        return original(input, running_mean, running_var, weight, bias, False, momentum, eps)

    patches.replace(nn.SyncBatchNorm, "forward", nn.BatchNorm2d.forward, layer)


def reseed_python_and_numpy() -> None:
    """Give every batch on every rank the same draws, such as mixup's share."""
    random.seed(0)
    np.random.seed(0)


def _pattern(result: Tensor) -> Tensor:
    """Return numbers between 0 and 1 that depend only on the index in the last dimension.

    Every sample of a batch then gets the same ones, whatever its place and the batch's size.
    """
    length = result.size(-1) if result.dim() > 1 else 1
    steps = torch.arange(length, dtype=torch.float64, device="cpu")
    numbers = ((_FIRST + _GOLDEN * steps) % 1).clamp(0.001, 0.999).float().to(result.device)
    return numbers if result.dim() > 1 else numbers[0]


def draw_evenly(name: str, given: dict[str, Any], draw: Callable[[], Any]) -> Any:
    """Run the random operator `name`, and replace its result. `given` has its arguments."""
    if name not in (*_UNIFORM, *_NORMAL, *_INTEGER, "bernoulli", "bernoulli_", "randperm"):
        with seeded("held equal"):
            return draw()
    result = draw()
    if type(result) is not Tensor or result.is_complex() or result.is_meta:
        return result
    if name == "randperm":  # This leaves each sample with itself as its partner in mixup.
        return result.copy_(torch.arange(len(result), device=result.device))
    share = _pattern(result)
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
    if name in _NORMAL:
        return result.copy_(given.get("mean", 0) + given.get("std", 1) * torch.special.ndtri(share))
    if name in _UNIFORM:
        return result.copy_(low + ((1 if high is None else high) - low) * share)
    if name in _INTEGER:
        return (
            result if high is None else result.copy_(low + ((high - low) * share.double()).long())
        )
    return result.copy_(share < given.get("p", 0.5 if name.endswith("_") else given["self"]))
