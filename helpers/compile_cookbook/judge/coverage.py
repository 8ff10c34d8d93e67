"""What the comparisons of a check really tested."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..core.formats.results import UNCLIPPED, Comparison
from ..core.nudging import is_near_zero
from .assemble import assemble, seen_from
from .compare import Steps


@dataclass(frozen=True)
class Gradients:
    sizes: dict[str, int]  # The number of elements of each parameter.
    tested: set[str]  # A wholly wrong gradient of these would have failed a comparison.
    too_small: list[str]  # These got gradients, but only zeros or values that drown in the rest.

    @property
    def share_too_small(self) -> float:
        elements = sum(self.sizes[name] for name in self.too_small)
        return elements / max(1, elements + sum(self.sizes[name] for name in self.tested))


def _with_signal(rows: Iterable[Comparison], kind: str) -> set[str]:
    tested = (row for row in rows if row.kind == kind and row.has_signal and row.judgeable)
    return {row.name.removesuffix(UNCLIPPED) for row in tested}


def gradients(steps: Steps, rows: Sequence[Comparison]) -> Gradients:
    sizes: dict[str, int] = {}
    with_gradient: set[str] = set()
    for step in (step for ranks in steps for step in ranks):
        unclipped = {name.removesuffix(UNCLIPPED): one for name, one in step.unclipped.items()}
        for table in (step.before, step.weights, unclipped):
            sizes |= {n: math.prod(one.layout.shape) for n, one in table.items() if n not in sizes}
        with_gradient |= {*unclipped, *(name for name, one in step.gradients.items() if one.values)}
    tested = _with_signal(rows, "gradient") & sizes.keys()
    return Gradients(sizes, tested, [n for n in sizes if n in with_gradient and n not in tested])


def updates_are_too_small(steps: Steps, rows: Sequence[Comparison]) -> bool:
    """Return whether the optimizer is compiled, and no update stood out from rounding."""
    is_compiled = any(step.conditions.compiled_update for ranks in steps for step in ranks)
    return is_compiled and not _with_signal(rows, "update")


def noisy_updates(rows: Sequence[Comparison]) -> list[str]:
    """Name the parameters whose updates rounding always changed by about their own size."""
    noisy = (row.name for row in rows if row.kind == "update" and row.allowance > 1)
    tested = _with_signal(rows, "update")
    return [name for name in dict.fromkeys(noisy) if name not in tested]


def has_weights_near_zero(steps: Steps) -> bool:
    weights = seen_from(0, assemble([{**step.before, **step.weights} for step in steps[0]]))
    return any(is_near_zero(name, one.layout.shape, one.rms) for name, one in weights.items())
