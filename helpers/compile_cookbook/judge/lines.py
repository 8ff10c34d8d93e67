"""Comparing the runs of two launch lines that should train alike."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..core.recording import Recording
from ..core.training import Rounds
from . import by_name
from .by_name import Gap, Ranks, norm, whole
from .division import data_groups

_UPDATE = 2e-3
# This is the tolerance of a whole update if the two optimizers did not get the same gradients, or
# if they compute in 16 bits, as Muon does.
_NOISY_UPDATE = 0.1


@dataclass(frozen=True)
class Difference:
    step: int
    names: list[str]  # They are in the model's order.
    size: float
    factor: float | None


@dataclass(frozen=True)
class Data:
    """What one step of each line trained on."""

    are_same: bool | None  # This is None if the check saw none of it.
    counts: tuple[int, int] = (0, 0)
    from_loader: bool = False


def _deltas(ranks: Ranks) -> by_name.Tensors:
    before = whole(ranks, "state")
    return {name: after - before[name] for name, after in whole(ranks, "after").items()}


def _update(number: int, first: Ranks, second: Ranks) -> tuple[Difference | None, bool]:
    """Return how the updates differ, and whether they were large enough to tell."""
    gap, weights = Gap(_deltas(second), _deltas(first)), whole(first, "state")
    eps = [by_name.epsilons(ranks) for ranks in (first, second)]
    names = list({**gap.want, **gap.have})
    rounding = {name: max(eps[0][name], eps[1][name]) * norm(weights[name]) for name in names}
    is_muon = any("Muon" in name for name in (*first[0].optimizers, *second[0].optimizers))
    is_exact = all(step.took_gradients for step in second) and not is_muon
    errors = {name: gap.error(name) for name in names}
    sizes = {name: norm(gap.want.get(name, 0 * weights[name])) for name in names}
    tolerance = _UPDATE if is_exact else _NOISY_UPDATE
    wrong = [name for name in names if not errors[name] <= tolerance * sizes[name] + rounding[name]]
    all_rounding = math.hypot(*rounding.values())
    if not is_exact and math.hypot(*errors.values()) <= tolerance * gap.scale + all_rounding:
        wrong = []
    size = gap.size() if gap.scale else math.inf
    found = Difference(number, wrong, size, gap.factor(0.01)) if wrong else None
    return found, gap.scale > 2 * all_rounding


def _samples(run: Recording, rounds: Rounds | None, index: int) -> Counter[str] | None:
    if not rounds or index >= len(rounds.of_step) or not all(run.sample_digests):
        return None
    number = rounds.of_step[index]
    return Counter(
        sample
        for rank in set(data_groups(run.sample_digests))
        for batches, stride in zip(run.sample_digests[rank], rounds.strides, strict=True)
        for batch in batches[number * stride : (number + 1) * stride]
        for sample in batch
    )


def _pooled_outputs(ranks: Ranks) -> dict[str, float]:
    sums: dict[str, tuple[float, int]] = {}
    for step in ranks:
        for name, (squares, count) in step.operations.outputs.items():
            before = sums.get(name, (0.0, 0))
            sums[name] = before[0] + squares, before[1] + count
    return {name: math.sqrt(squares / count) for name, (squares, count) in sums.items()}


@dataclass(frozen=True)
class TwoRuns:
    first: Recording
    second: Recording
    most_steps: int | None = None

    @cached_property
    def steps(self) -> Sequence[tuple[Ranks, Ranks]]:
        pairs = zip(self.first.named_steps, self.second.named_steps, strict=False)
        return list(pairs)[: self.most_steps]

    @cached_property
    def gaps(self) -> dict[int, Gap]:
        """Compare the gradients of the steps that began from the same weights, by step number."""
        found = {
            number: Gap.of_gradients(second, first)
            for number, (first, second) in enumerate(self.steps, start=1)
            if not by_name.other_start(first, second)
        }
        return {number: gap for number, gap in found.items() if gap.scale > 0}

    def unknown_shards(self) -> str | None:
        names = (
            name for ranks in self.steps[0] for name in by_name.unequal_replicas(ranks, "state")
        )
        return next(names, None)

    def drift(self) -> tuple[int, int, str] | None:
        """Find the step, the line and the parameter where the replicas of just one line part."""
        for number, pair in enumerate(self.steps, start=1):
            names = [next(by_name.unequal_replicas(ranks, "after"), None) for ranks in pair]
            if names.count(None) == 1:
                return number, 1 - names.index(None), names[0] or names[1] or ""
        return None

    def gradients(self, tolerance: float) -> Difference | None:
        for number, gap in self.gaps.items():
            if not gap.has_signal:
                return Difference(number, list(gap.want), math.inf, None)
            if wrong := gap.wrong(tolerance):
                return Difference(number, wrong, gap.size(), gap.factor(tolerance))
        return None

    def updates(self) -> tuple[Difference | None, bool]:
        found = [_update(number, *self.steps[number - 1]) for number in self.gaps]
        return next((one for one, _ in found if one), None), any(tested for _, tested in found)

    def losses(self) -> Iterator[tuple[int, float, float]]:
        for number in self.gaps:
            first, second = map(by_name.loss, self.steps[number - 1])
            if first is not None and second is not None:
                yield number, first, second

    def dropout_rates(self) -> list[set[float]]:
        runs = (run.named_steps for run in (self.first, self.second))
        return [
            {p for r in run for step in r for p in step.operations.dropout_rates} for run in runs
        ]

    def held_equal(self, line: int) -> list[str]:
        every = (step for pair in self.steps for step in pair[line])
        return sorted({what for step in every for what in step.operations.held})

    def other_option(self) -> tuple[int, str, str, float, float] | None:
        """Find a step, a parameter and an optimizer's option that has two values for it.

        A small weight decay changes an update by less than the tolerance.
        """
        for number, (first, second) in enumerate(self.steps, start=1):
            own, theirs = ({k: v for s in r for k, v in s.options.items()} for r in (first, second))
            for key in own if first[0].optimizers == second[0].optimizers else ():
                if key in theirs and not math.isclose(own[key], theirs[key], rel_tol=1e-5):
                    return number, *key, own[key], theirs[key]
        return None

    def _has_one_input_shape(self, index: int) -> bool:
        shapes = [
            {s for step in r for s in step.operations.input_shapes} for r in self.steps[index]
        ]
        return shapes[0] == shapes[1] and len(shapes[0]) == 1

    def data(self, index: int, rounds: Sequence[Rounds | None]) -> Data:
        rows = [
            {row for step in r for row in step.operations.input_rows} for r in self.steps[index]
        ]
        first, second = (
            _samples(self.first, rounds[0], index),
            _samples(self.second, rounds[1], index),
        )
        if first is None or second is None:
            return Data(rows[0] == rows[1] if all(rows) else None, (len(rows[0]), len(rows[1])))
        if first == second and self._has_one_input_shape(index) and rows[0] != rows[1]:
            return Data(False, (len(rows[0]), len(rows[1])))
        return Data(first == second, (first.total(), second.total()), from_loader=True)

    def first_module(self, number: int, tolerance: float) -> tuple[bool, str | None]:
        """Return whether the outputs could be compared, and the first module whose outputs differ.

        Padding changes the size of an output, so all inputs must have had one shape.
        """
        first, second = map(_pooled_outputs, self.steps[number - 1])
        shared = [name for name in first if name in second]
        if not (shared and self._has_one_input_shape(number - 1)):
            return False, None
        same = {n: math.isclose(first[n], second[n], rel_tol=tolerance / 100) for n in shared}
        return True, next((name for name in shared if not same[name]), None)
