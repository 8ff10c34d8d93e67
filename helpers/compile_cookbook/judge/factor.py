"""Finding gradients that are the expected ones times a factor, under the noise of low precision.

Rounding errors point in random directions, so they nearly cancel along the direction of the
gradient. Measuring along that direction reveals a factor that is far smaller than the tensor's
tolerance.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core.formats.results import Comparison
from .assemble import Whole, assemble, seen_from
from .compare import Ranks, Steps
from .measure import best_factor, pooled_rms, relative
from .tolerances import MARGIN, Precision, sizes_of

TYPICAL = "the median parameter"
_ENOUGH_ELEMENTS = 64  # A tensor needs this many for its own rounding errors to cancel.


@dataclass(frozen=True)
class _Sample:
    step: int
    excess: float  # The factor minus 1.
    noise: float  # How large an excess the calibration runs got from rounding alone.


def _gradients(ranks: Ranks) -> dict[str, Whole]:
    copies = assemble([step.gradients for step in ranks])
    return {name: one for name, one in seen_from(0, copies).items() if one.covered}


def _excess(have: Whole | None, want: Whole) -> tuple[float, float] | None:
    """Return the best-fitting factor minus 1, and the relative error, if both can be computed."""
    actual, expected = have.load() if have else None, want.load()
    if actual is None or expected is None or actual.shape != expected.shape:
        return None
    factor, gap = best_factor(actual, expected)
    return (factor - 1, relative(gap, want.rms)) if math.isfinite(factor) else None


def _samples(
    step: int, have: Ranks, want: Ranks, rounded: Sequence[Ranks], precision: Precision
) -> Iterator[tuple[object, _Sample]]:
    """Yield a sample for each large tensor, and one for the median of this step's tensors."""
    actual, expected, others = _gradients(have), _gradients(want), list(map(_gradients, rounded))
    sizes = sizes_of(expected)
    least = precision.low.least_size * pooled_rms(sizes.values())
    excesses: dict[str, list[float]] = {}
    for name, (size, numel) in sizes.items():
        # A gradient this small may be nothing but noise.
        if name not in precision.low_names or not size > least:
            continue
        found = [_excess(run.get(name), expected[name]) for run in (actual, *others)]
        if len(pairs := list(filter(None, found))) == len(found):
            excesses[name] = [excess for excess, _ in pairs]
            # A large gradient may still have low rank, and then its errors cancel less.
            noise = max(max(abs(excess), error / MARGIN) for excess, error in pairs[1:])
            if numel >= _ENOUGH_ELEMENTS:
                yield name, _Sample(step, pairs[0][0], noise)
    if len(excesses) > 1:
        own, *noises = map(statistics.median, zip(*excesses.values(), strict=True))
        yield frozenset(expected), _Sample(step, own, max(map(abs, noises)))


def _finding(name: str, samples: list[_Sample], floor: float) -> Comparison | None:
    """Return a failure if all steps share a factor, or one step's is far beyond the noise."""
    noise = math.sqrt(statistics.fmean(sample.noise**2 for sample in samples))
    tests = [(sample.step, sample.excess, MARGIN * noise) for sample in samples]
    if len({sample.excess > 0 for sample in samples}) == 1:
        typical = statistics.median(sample.excess for sample in samples)
        tests.insert(0, (samples[0].step, typical, MARGIN * noise / math.sqrt(len(samples))))
    for step, excess, limit in tests:
        if abs(excess) > (allowed := max(floor, limit)):
            scale = round(1 + excess, 3)
            return Comparison(step, 0, "gradient", name, abs(excess), allowed, scale=scale)
    return None


def common_factors(
    run: Steps, eager_run: Steps, precision: Precision, rounded: Sequence[Steps]
) -> list[Comparison]:
    """Return a failed comparison for each gradient that is off by a factor, and no passing ones.

    The tolerance leaves room for one scalar that is rounded twice, such as a clipping norm.
    """
    series: defaultdict[object, list[_Sample]] = defaultdict(list)
    for index, (have, want) in enumerate(zip(run, eager_run, strict=False)):
        if precision.low_names and (others := [s[index] for s in rounded if index < len(s)]):
            for key, sample in _samples(index + 1, have, want, others, precision):
                series[key].append(sample)
    found = (
        _finding(key if isinstance(key, str) else TYPICAL, samples, 2 * precision.low.floor)
        for key, samples in series.items()
    )
    return sorted(filter(None, found), key=lambda row: row.name != TYPICAL)
