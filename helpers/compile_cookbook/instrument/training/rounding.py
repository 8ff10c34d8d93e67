"""This module measures how many 16-bit weights are too coarse for their updates to move them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, optim

from ...core.training import Swallowed
from .. import summary
from ..optimizers import Optimizers, SteppedGroup
from ..recorder import OpenStep, Recorder

# These optimizers move each weight by about the learning rate.
_NORMALISED = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adamax)


@dataclass
class _Elements:
    """What has happened to a sample of one parameter's elements."""

    size: int
    before: NDArray[np.float64]
    has_gradient: NDArray[np.bool_]
    moved: NDArray[np.bool_]
    will_move: Any = False  # The rate is still rising, and may move these later.
    rate: float = np.inf
    highest_rate: float = 0.0


def _sample(tensor: Tensor | None) -> NDArray[np.float64] | None:
    values = None if tensor is None else summary.readable(tensor)
    return None if values is None else np.frombuffer(summary.sample(values).numbers)


class RoundingWatcher:
    """Only torch's own optimizers are watched. Others may keep what rounding lost, and add it
    later, as Kahan summation does."""

    def __init__(self, recorder: Recorder, optimizers: Optimizers) -> None:
        self._optimizers, self._dtype = optimizers, ""
        self._narrow: dict[str, _Elements] = {}
        self._other_sizes: dict[str, int] = {}
        recorder.on_gradients.append(self._before_update)
        recorder.on_updated.append(self._after_update)

    def _before_update(self, step: OpenStep, names: list[str]) -> None:
        stepping = self._optimizers.stepping
        is_torchs = all(type(one.optimizer).__module__.startswith("torch.") for one in stepping)
        groups = {id(parameter): one for one in stepping for parameter in one.group["params"]}
        for name in step.with_gradient.intersection(names):
            local = step.updated[name]
            weight, group = local.weight, groups.get(id(local.parameter))
            if not (is_torchs and group and group.rate is not None and weight.element_size() == 2):
                self._other_sizes[name] = weight.numel()
                continue
            before, gradient = _sample(weight), _sample(local.gradient())
            if before is None or gradient is None or before.shape != gradient.shape:
                continue
            self._dtype, none = str(weight.dtype), np.zeros(before.shape, bool)
            seen = self._narrow.setdefault(name, _Elements(weight.numel(), before, none, none))
            seen.before, seen.has_gradient = before, seen.has_gradient | (gradient != 0)
            seen.will_move = _will_move(seen, group, torch.finfo(weight.dtype).eps)

    def _after_update(self, step: OpenStep) -> None:
        for name in step.with_gradient & self._narrow.keys():
            seen = self._narrow[name]
            seen.moved = seen.moved | (_sample(step.updated[name].weight) != seen.before)

    def state(self) -> Swallowed:
        still, trained = 0.0, float(sum(self._other_sizes.values()))
        for seen in self._narrow.values():
            still += seen.size * np.mean(seen.has_gradient & ~(seen.moved | seen.will_move))
            trained += seen.size * np.mean(seen.has_gradient)
        return Swallowed(self._dtype.removeprefix("torch."), float(still), float(trained))


def _will_move(seen: _Elements, stepped: SteppedGroup, eps: float) -> Any:
    """Say which elements the highest rate of a warm-up may move. True stands for all of them."""
    rate = stepped.rate or 0.0
    is_rising, seen.rate = rate > seen.rate, rate
    seen.highest_rate = max(seen.highest_rate, rate)
    peak = float(stepped.group.get("max_lr", stepped.group.get("initial_lr", 0.0)))
    if peak <= seen.highest_rate:
        return (is_rising and rate != peak) or not seen.highest_rate
    if not isinstance(stepped.optimizer, _NORMALISED):
        return True
    spacing = eps * 2.0 ** np.floor(np.log2(np.maximum(np.abs(seen.before), 1e-30)))
    return peak > spacing / 2
