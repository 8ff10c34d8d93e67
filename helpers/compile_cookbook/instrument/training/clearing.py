"""This module finds parameters whose gradients pile up from one optimizer step to the next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import summary
from ..inspection.digest import digest
from ..recorder import OpenStep, Recorder

_LEAST_STEPS = 2


@dataclass
class _Left:
    """The gradient that a step left behind."""

    parameter: Tensor
    gradient: int  # Its id.
    digest: str | None
    is_still_there: bool = False  # The next backward pass began with it.


def _is_empty(parameter: Tensor) -> bool:
    values = None if parameter.grad is None else summary.readable(parameter.grad)
    return values is None or not bool(values.any())


class NeverCleared:
    """A loop may clear its gradients at any moment before the backward pass that counts. In a
    GAN, that is not the first one after the step, so every backward pass is looked at."""

    def __init__(self, recorder: Recorder) -> None:
        self._models, self._cleared = recorder.models, set[str]()
        self._left: dict[str, _Left] = {}
        self._steps_piled_up: dict[str, int] = {}
        recorder.on_backward.append(self._before_backward)
        recorder.on_end.append(self._end_step)

    @torch.no_grad()
    def _before_backward(self) -> None:
        for name, left in list(self._left.items()):
            gradient = left.parameter.grad
            if (
                gradient is None
                or id(gradient) != left.gradient
                or _is_empty(left.parameter)
                or not (left.is_still_there or digest(gradient) == left.digest)
            ):
                self._cleared.add(name)
                del self._left[name]
            left.is_still_there = True

    def _end_step(self, number: int, step: OpenStep, activity: object) -> None:
        names = step.with_gradient - self._cleared
        # A master copy in no module has its gradient overwritten, and so needs no clearing.
        in_modules = {id(one) for root in self._models.roots if names for one in root.parameters()}
        for name in names:
            parameter, left = step.updated[name].parameter, self._left.pop(name, None)
            if id(parameter) not in in_modules or parameter.grad is None or _is_empty(parameter):
                continue
            new = _Left(parameter, id(parameter.grad), digest(parameter.grad))
            if left and left.is_still_there and new.gradient == left.gradient:
                self._steps_piled_up[name] = self._steps_piled_up.get(name, 0) + 1
            elif left:
                self._cleared.add(name)
                continue
            self._left[name] = new

    def names(self) -> tuple[str, ...]:
        enough = (name for name, steps in self._steps_piled_up.items() if steps >= _LEAST_STEPS)
        return tuple(sorted(set(enough) - self._cleared))
