"""Finding one row or filter of a gradient that is wholly wrong, under the noise of low precision.

One wrong row in 64 moves the whole tensor by 12%, which bf16 can also do. Rounding may spoil a row
too, by flipping a ReLU, but not the same row in every step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.formats.results import Comparison
from .assemble import Whole, assemble, seen_from
from .compare import Ranks
from .tolerances import LOW_PRECISION, Precision

_WHOLLY_WRONG = 0.7  # This is the least error of such a row, relative to the row's own size.
_MARGIN = 3.0
_SHORTEST_ROW = 4
_MOST_STEPS = 8


@dataclass
class _Tally:
    """For each row of one tensor, this counts the steps in which it was clearly right or wrong."""

    first_step: int
    wrong: Tensor
    right: Tensor


def _gradients(ranks: Ranks) -> dict[str, Whole]:
    return seen_from(0, assemble([step.gradients for step in ranks]))


def _norms(tensor: Tensor, dimension: int) -> Tensor:
    return torch.linalg.vector_norm(tensor.transpose(0, dimension).flatten(1), dim=1)


def _load(tensor: Whole | None, like: Whole) -> Tensor | None:
    fits = tensor and tensor.layout.shape == like.layout.shape and tensor.covered
    values = tensor.load() if tensor and fits and not tensor.projected else None
    return (
        None if values is None or values.is_complex() else values.detach().to("cpu", torch.float32)
    )


class WrongRows:
    """Give it the steps one at a time. It looks at the rows and the columns of each gradient."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, int], _Tally] = {}

    def add_step(
        self, number: int, have: Ranks, want: Ranks, rounded: Sequence[Ranks], precision: Precision
    ) -> None:
        if number > _MOST_STEPS or not (rounded and (precision.all_low or precision.low_names)):
            return
        own, others = _gradients(have), list(map(_gradients, rounded))
        for name, whole in _gradients(want).items():
            if len(whole.layout.shape) < 2 or precision.of(name) is not precision.low:
                continue
            actual, expected = _load(own.get(name), whole), _load(whole, whole)
            noisy = [one for run in others if (one := _load(run.get(name), whole)) is not None]
            if actual is None or expected is None or not noisy:
                continue
            for dimension in (0, 1):
                if expected.numel() < _SHORTEST_ROW * expected.shape[dimension]:
                    continue
                error, size = _norms(actual - expected, dimension), _norms(expected, dimension)
                noise = torch.stack([_norms(one - expected, dimension) for one in noisy]).amax(0)
                noise = _MARGIN * noise.clamp(min=float(noise.square().mean().sqrt()))
                is_wrong = error > _WHOLLY_WRONG * size
                none = torch.zeros_like(size)
                tally = self._tallies.setdefault((name, dimension), _Tally(number, none, none))
                if tally.wrong.shape == size.shape:
                    tally.wrong = tally.wrong + (is_wrong & (error > noise))
                    tally.right = tally.right + (~is_wrong & (size > noise))

    def findings(self) -> Iterator[Comparison]:
        for (name, dimension), tally in self._tallies.items():
            if rows := ((tally.wrong > 1) & (tally.right == 0)).nonzero().flatten().tolist():
                where = f"{'column' if dimension else 'row'} {rows[0]} of {len(tally.wrong)}"
                problem = f"is wholly wrong in {where}, in several steps"
                limit = LOW_PRECISION.floor
                yield Comparison(tally.first_step, 0, "gradient", name, 0.0, limit, problem=problem)
