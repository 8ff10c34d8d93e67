"""Comparing the updates of an optimizer that computes in 16 bits.

Muon orthogonalises each update in bf16. That turns rounding errors into full-size steps in the
directions where the gradient is nearly zero, so two correct updates can differ by half their size.
They still agree in the directions that the gradient has, so they are compared there.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..core.formats.results import Comparison
from .assemble import Copies, Whole
from .measure import Tolerance, relative, rms
from .tolerances import MARGIN, Precision, View, beyond_rounding, for_rounding

# An update may be this many times larger than the calibration's, which has rounding errors too.
_LARGEST_SIZE = 2.0
# Muon flattens the kernel of a convolution, and treats stacked experts as a batch of matrices.
_AS_MATRICES: list[Callable[[Tensor], Tensor]] = [
    lambda tensor: tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1),
    torch.atleast_2d,
]


@dataclass(frozen=True)
class Replayed:
    """One step of the workload's optimizer, in one process."""

    before: View
    exact: View  # The new weights, with everything computed in float64.
    rounded: View  # The new weights, at the optimizer's own precision.
    gradients: Mapping[str, Sequence[Whole]]  # Each parameter's non-zero gradients so far.

    def reached(self) -> set[str]:
        """Name the parameters whose updates the 16-bit arithmetic changes."""
        return {
            name
            for name, weight in self.exact.items()
            if self.gradients.get(name) and weight.dtype and weight.dtype.is_floating_point
            if beyond_rounding(self.rounded[name], weight, self.before[name])
        }


def _load(whole: Whole) -> Tensor:
    tensor = whole.load()
    assert tensor is not None
    return tensor.detach().to("cpu", torch.float64)


def error_along(gradient: Tensor, update: Tensor, expected: Tensor) -> float:
    """Return the relative error of ΔW·Gᵀ or of Gᵀ·ΔW, whichever is larger."""
    if gradient.shape[-2] > gradient.shape[-1]:
        gradient, update, expected = gradient.mT, update.mT, expected.mT
    gram = gradient @ gradient.mT

    def sizes(matrix: Tensor) -> tuple[float, float]:
        # The second is the norm of Gᵀ·ΔW, found without building that larger product.
        squared = float((matrix * (gram @ matrix)).sum())
        return float((matrix @ gradient.mT).norm()), math.sqrt(abs(squared))

    return max(map(relative, sizes(update - expected), sizes(expected)))


def _calibrate(name: str, replayed: Replayed) -> tuple[float, Callable[[Tensor], float]]:
    """Return the calibration's error, and a function that measures an update's in the same way.

    An optimizer with momentum follows the gradients so far, and one without follows the latest.
    The calibration agrees best in the directions and the view that the optimizer really used.
    """
    before = _load(replayed.before[name])
    rounded, exact = (_load(run[name]) - before for run in (replayed.rounded, replayed.exact))
    *earlier, last = replayed.gradients[name]
    gradients = [_load(last)]
    if earlier:
        gradients.append(sum(map(_load, earlier), gradients[0]))

    def error(gradient: Tensor, view: Callable[[Tensor], Tensor], update: Tensor) -> float:
        return error_along(view(gradient), view(update), view(exact))

    views = _AS_MATRICES if before.ndim > 2 else _AS_MATRICES[:1]
    measures = [partial(error, gradient, view) for gradient in gradients for view in views]
    return min(((measure(rounded), measure) for measure in measures), key=lambda pair: pair[0])


def compare_along_gradients(
    number: int, have: Copies, replayed: Replayed, names: set[str]
) -> Iterator[Comparison]:
    """Compare the new weights in `have` with the replay's, for the parameters in `names`."""
    # Only the errors are kept, because each of the functions holds whole tensors.
    errors = {name: _calibrate(name, replayed)[0] for name in replayed.reached()}
    allowed = for_rounding(dict.fromkeys(errors, 1.0), errors, Precision(all_low=True))
    for name in (name for name in have if name in names):
        judgeable = allowed[name].judgeable
        for copy in have[name]:
            error, tolerance = _worst(name, copy, replayed, allowed[name])
            for rank in copy.ranks:
                yield Comparison(number, rank, "update", name, error, tolerance, judgeable)


def _worst(name: str, copy: Whole, replayed: Replayed, along: Tolerance) -> tuple[float, float]:
    """Return an error and its tolerance, from the first of three tests that fails, if one does.

    The last two look at the whole update, to find a fault in the directions that the first ignores.
    """
    before = _load(replayed.before[name])
    update, exact, rounded = (
        _load(weight) - before for weight in (copy, replayed.exact[name], replayed.rounded[name])
    )
    size, largest = rms(exact), max(rms(exact), rms(rounded))
    _, measure = _calibrate(name, replayed)
    whole_tolerance = max(along.relative, MARGIN * relative(rms(rounded - exact), size))
    tests = [
        (measure(update), along.relative),
        (relative(rms(update - exact), size), whole_tolerance),
        (relative(rms(update), largest) - 1, _LARGEST_SIZE - 1),
    ]
    return next((test for test in tests if test[0] > test[1]), tests[0])
