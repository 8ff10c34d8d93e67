"""Comparing two runs by parameter name, whatever the sharding of each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..core.by_name import NamedStep, Part

Vector = NDArray[np.float64]
Tensors = Mapping[str, Vector]
Ranks = Sequence[NamedStep]
TableName = Literal["state", "gradients", "after"]

# Two float32 gradients agree to within this share of their norm. Other batch sizes round
# differently, and that can move an activation across the kink of a ReLU.
FULL_PRECISION = 2e-3
LOW_PRECISION = 1e-2
_ONE_PARAMETER = 25  # A single parameter may be off by this many times the tolerance of the whole.


def norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector))


def _replicas(ranks: Ranks, table: TableName) -> dict[str, dict[object, list[Part]]]:
    found: dict[str, dict[object, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for step in ranks:
        for name, part in getattr(step, table).items():
            found[name][part.shard, part.stage, len(part.numbers)].append(part)
    return found


def whole(ranks: Ranks, table: TableName) -> dict[str, Vector]:
    """Add up the shards of each tensor. Replicas that differ are averaged."""
    found = {}
    for name, shards in _replicas(ranks, table).items():
        means = [np.mean([np.frombuffer(p.numbers) for p in one], 0) for one in shards.values()]
        found[name] = np.sum([one for one in means if len(one) == len(means[0])], 0)
    return found


def unequal_replicas(ranks: Ranks, table: TableName) -> Iterator[str]:
    """Yield the names under which the ranks hold tensors that are neither shards nor replicas."""
    for name, shards in _replicas(ranks, table).items():
        first = next(iter(shards.values()))[0]
        differ = any(parts[0].shape != first.shape for parts in shards.values())
        # Pipeline stages may share a tied weight, or may each have a layer called "0".
        differ |= len({parts[0].stage for parts in shards.values()}) > 1
        for own, *others in shards.values():
            vector = np.frombuffer(own.numbers)
            limit = max(1e-5, own.eps) * norm(vector)
            differ |= any(norm(np.frombuffer(one.numbers) - vector) > limit for one in others)
        if differ:
            yield name


def shapes(ranks: Ranks) -> dict[str, tuple[int, ...]]:
    return {name: part.shape for step in ranks for name, part in step.state.items()}


def epsilons(ranks: Ranks) -> dict[str, float]:
    return {name: part.eps for step in ranks for name, part in step.state.items()}


def other_shape(one: Ranks, other: Ranks) -> str | None:
    """Name a tensor that only one of the runs has, or that has another shape in each."""
    own, theirs = shapes(one), shapes(other)
    return next((name for name in own | theirs if own.get(name) != theirs.get(name)), None)


def with_names_of(wanted: Ranks, steps: Sequence[Ranks]) -> list[list[NamedStep]]:
    """Give the tensors of `steps` the names in `wanted`, if the names differ only by a prefix.

    Names start from the DDP or FSDP wrapper. A script may use none when it has one rank, and its
    names then start from a module further out.
    """
    own, theirs = shapes(steps[0]) if steps else {}, shapes(wanted)
    first = next(iter(theirs), "")
    prefixes = (name.removesuffix(first) for name in own if name.endswith(f".{first}"))
    prefix = next((one for one in prefixes if {one + name for name in theirs} == own.keys()), "")

    def renamed(table: dict[str, Part]) -> dict[str, Part]:
        return {name.removeprefix(prefix): part for name, part in table.items()}

    return [
        [replace(s, state=renamed(s.state), gradients=renamed(s.gradients)) for s in ranks]
        for ranks in steps
    ]


def other_start(one: Ranks, other: Ranks) -> str | None:
    """Name a weight or a buffer that had other values in each run when the step began."""
    if name := other_shape(one, other):
        return name
    own, theirs = whole(one, "state"), whole(other, "state")
    own_eps, their_eps = epsilons(one), epsilons(other)
    for name, vector in theirs.items():
        # One run may keep in 16 bits what the other keeps in float32.
        eps = 1e-6 if own_eps[name] == their_eps[name] else max(own_eps[name], their_eps[name])
        if not norm(own[name] - vector) <= eps * norm(vector):
            return name
    return None


def loss(ranks: Ranks) -> float | None:
    losses = [step.loss for step in ranks if step.loss is not None]
    return sum(losses) / len(losses) if losses else None


def is_low_precision(steps: Sequence[Ranks]) -> bool:
    every = [step for ranks in steps for step in ranks]
    narrow = any(part.eps > 1e-4 for step in every for part in step.gradients.values())
    return narrow or any(step.operations.low_precision for step in every)


@dataclass(frozen=True)
class Gap:
    """How far some tensors are from the expected ones. A missing tensor counts as zeros."""

    have: Tensors
    want: Tensors

    @classmethod
    def of_gradients(cls, have: Ranks, want: Ranks) -> "Gap":
        return cls(whole(have, "gradients"), whole(want, "gradients"))

    @cached_property
    def _pairs(self) -> dict[str, tuple[Vector, Vector]]:
        return {
            name: (self.have.get(name, 0 * vector), self.want.get(name, 0 * vector))
            for name, vector in {**self.have, **self.want}.items()
        }

    @cached_property
    def scale(self) -> float:
        return math.hypot(*(norm(want) for _, want in self._pairs.values()))

    @property
    def has_signal(self) -> bool:
        finite = all(np.isfinite(vector).all() for pair in self._pairs.values() for vector in pair)
        return finite and self.scale > 0

    def size(self, factor: float = 1.0) -> float:
        """Return the norm of the difference from `factor` times the expected, relative to that."""
        gaps = (norm(have - factor * want) for have, want in self._pairs.values())
        return math.hypot(*gaps) / (abs(factor) * self.scale) if factor else math.inf

    def error(self, name: str) -> float:
        have, want = self._pairs[name]
        return norm(have - want)

    def of_one(self, name: str) -> float:
        """A tensor that is tiny beside the others is mostly rounding, so its size has a floor."""
        return self.error(name) / max(norm(self._pairs[name][1]), 0.01 * self.scale)

    def wrong(self, tolerance: float) -> list[str]:
        """Name the tensors that differ, in the model's order."""
        if self.size() <= tolerance:
            return [name for name in self._pairs if self.of_one(name) > _ONE_PARAMETER * tolerance]
        worst = max(map(self.of_one, self._pairs))
        return [name for name in self._pairs if self.of_one(name) >= min(tolerance, worst)]

    def factor(self, tolerance: float, names: Sequence[str] = ()) -> float | None:
        """Return the one factor that explains the difference, of all tensors or of `names`."""
        part = self
        if names:
            have, want = ({n: self._pairs[n][side] for n in names} for side in (0, 1))
            part = Gap(have, want)
        if not part.has_signal:
            return None
        factor = sum(float(have @ want) for have, want in part._pairs.values()) / part.scale**2
        is_far_from_one = abs(factor - 1) > 5 * tolerance
        return factor if is_far_from_one and part.size(factor) <= tolerance else None
