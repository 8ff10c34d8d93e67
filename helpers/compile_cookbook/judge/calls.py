"""Comparing what calls of compiled code returned and changed with the same calls in eager mode.

A call that cannot be compared gets a comparison that is not judgeable, so that the report names it.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.formats.results import Comparison, Problem
from ..core.observations import Call, Summary
from .compare import Steps
from .direction import is_reversed
from .measure import relative
from .tolerances import (
    COMPILED_UPDATE,
    FULL_PRECISION,
    LOW_PRECISION,
    MARGIN,
    against_eager,
    coarsest_rounding,
    makes_kernels,
)

_FEW_ELEMENTS = 16  # One flipped choice can change an output this small by any amount.
_BEYOND_CHANCE = 5.0  # Two samples of one distribution have a relative distance of about 1.4.
_AMPLIFICATION = 8  # Outputs may differ by this many times as much as the inputs did.


@dataclass(frozen=True)
class _Gap:
    """How far one tensor of a call is from the expected one."""

    name: str
    error: float = 0.0
    rounding: float = 0.0  # The error that the tensor's own dtype can cause.
    problem: str | None = None
    can_flip: bool = False  # It is the kind of tensor that one different choice changes greatly.
    is_smooth: bool = False  # It is known to depend on no such choice.


def _numbers(summary: Summary) -> np.ndarray:
    return np.frombuffer(summary.numbers)


def _rms(numbers: np.ndarray) -> float:
    return float(np.linalg.norm(numbers)) / math.sqrt(len(numbers))


def _input_error(have: Call, want: Call) -> float:
    """Return the largest relative difference between the two calls' inputs."""
    if have.inputs == want.inputs:
        return 0.0
    if [one.shape for one in have.inputs] != [one.shape for one in want.inputs]:
        return math.inf
    pairs = ((a, b) for a, b in zip(have.inputs, want.inputs, strict=True) if a != b)
    return max(
        relative(_rms(_numbers(a) - _numbers(b)), _rms(_numbers(b))) if b.eps else math.inf
        for a, b in pairs
    )


def _output_gap(name: str, have: Summary, want: Summary, least_size: float) -> _Gap:
    if have == want:
        return _Gap(name)
    if have.shape != want.shape:
        return _Gap(name, problem=f"has shape {have.shape} instead of {want.shape}", can_flip=True)
    if have.not_finite > want.not_finite:
        return _Gap(name, problem=Problem.NOT_FINITE)
    error = relative(_rms(_numbers(have) - _numbers(want)), max(_rms(_numbers(want)), least_size))
    can_flip = not want.eps or math.prod(want.shape) < _FEW_ELEMENTS
    return _Gap(name, error, 2 * want.eps, can_flip=can_flip)


def _change_gap(name: str, have: tuple[Summary, Summary], want: tuple[Summary, Summary]) -> _Gap:
    """The error is relative to the change, which for an EMA is far smaller than the tensor."""
    if have == want:
        return _Gap(name)
    if have[1].shape != want[1].shape:
        return _Gap(name, problem=f"has shape {have[1].shape} instead of {want[1].shape}")
    if have[1].not_finite > want[1].not_finite:
        return _Gap(name, problem=Problem.NOT_FINITE)
    (own_before, own_after), (before, after) = (map(_numbers, pair) for pair in (have, want))
    own_change, change = own_after - own_before, after - before
    if is_reversed(own_change, change):
        return _Gap(name, problem=Problem.REVERSED)
    # A tensor may be overwritten or added to, and may have differed by rounding before the call.
    gap = min(_rms(own_change - change), _rms(own_after - after))
    gap = max(0.0, gap - 2 * want[1].eps * _rms(after))
    can_flip = not want[1].eps or len(after) < _FEW_ELEMENTS
    return _Gap(name, relative(gap, max(_rms(change), _rms(own_change))), can_flip=can_flip)


def _gaps(have: Call, want: Call) -> Iterator[_Gap]:
    # A result such as a mean may be terms that cancel. Its noise then scales with the inputs.
    sizes = [_rms(_numbers(one)) for one in want.inputs if one.eps] if have != want else []
    least_size = FULL_PRECISION.least_size * statistics.median_low(sizes or [0.0])
    for name, expected in want.outputs.items():
        if name in have.outputs:
            gap = _output_gap(f"{name} of {want.site}", have.outputs[name], expected, least_size)
            yield replace(gap, is_smooth=name in have.smooth_outputs)
        elif "." not in name:  # An object's attribute may be a cache that compiled code skips.
            yield _Gap(f"{name} of {want.site}", problem=Problem.NONE)
    for name, (before, _) in (have.changes | want.changes).items():
        if name not in have.watched or name not in want.watched:
            continue
        unchanged = before, before
        label = f"the change that {want.site} makes to {name}"
        yield _change_gap(label, *(call.changes.get(name, unchanged) for call in (have, want)))


def _pairs(run: Steps, eager_run: Steps) -> Iterator[tuple[int, int, Call, Call | None]]:
    for number, (ranks, peers) in enumerate(zip(run, eager_run, strict=False), start=1):
        for rank, (have, want) in enumerate(zip(ranks, peers, strict=True)):
            # A run in float32 judges an optimizer that computes in 16 bits, by its updates alone.
            is_refereed = have.conditions.low_precision_update
            calls = (
                item for item in have.calls.items() if not (item[1].in_optimizer and is_refereed)
            )
            yield from ((number, rank, one, want.calls.get(key)) for key, one in calls)


def _noise(rounded: Sequence[Steps], eager_run: Steps) -> defaultdict[str, float]:
    """Return how far other rounding moved each tensor, at most, in any call from the same line."""
    noise = defaultdict[str, float](float)
    for _, _, have, want in (pair for run in rounded for pair in _pairs(run, eager_run)):
        if want and _input_error(have, want) <= LOW_PRECISION.cap:
            for gap in _gaps(have, want):
                noise[gap.name] = max(noise[gap.name], math.inf if gap.problem else gap.error)
    return noise


def compare_calls(run: Steps, eager_run: Steps, rounded: Sequence[Steps] = ()) -> list[Comparison]:
    """`rounded` holds eager runs with other rounding, which widen the tolerance."""
    low, other_kernels = coarsest_rounding(run), makes_kernels(run)
    floor, noise = max(against_eager(run).full.floor, 2 * low), _noise(rounded, eager_run)
    rows: list[Comparison] = []
    diverged: set[tuple[int, int, str]] = set()
    chancy: list[int] = []  # These rows may have failed because rounding flipped a choice.
    for step, rank, have, want in _pairs(run, eager_run):
        inherited = _AMPLIFICATION * _input_error(have, want) if want else math.inf
        # Once a loop such as text generation has taken another path, its hidden state differs too.
        if inherited > LOW_PRECISION.cap or (step, rank, have.site) in diverged or not want:
            diverged.add((step, rank, have.site))
            rows.append(Comparison(step, rank, "output", have.site, 0.0, floor, judgeable=False))
            continue
        for gap in _gaps(have, want):
            least = COMPILED_UPDATE if have.in_optimizer else 0.0
            allowed = max(floor, least, gap.rounding, inherited, MARGIN * noise[gap.name])
            judgeable = allowed <= LOW_PRECISION.cap
            problem = gap.problem if noise[gap.name] < math.inf else None
            row = Comparison(step, rank, "output", gap.name, gap.error, allowed, judgeable, problem)
            if row.failed and gap.problem != Problem.NOT_FINITE:
                # Inductor can lay random numbers out in another order, and Dynamo replaces NumPy's.
                if want.drew_numpy_random or (have.drew_torch_random and other_kernels):
                    is_gross = gap.error > _BEYOND_CHANCE and not gap.can_flip
                    row = row if is_gross else _left_out(row)
                elif other_kernels and have.is_discrete and gap.can_flip and not gap.is_smooth:
                    chancy.append(len(rows))
            rows.append(row if row.judgeable or row.failed else _left_out(row))
    # A flip is rare in float32, while a fault shows in most calls. In 16 bits both are common.
    calls, failures = Counter(row.name for row in rows), Counter(rows[i].name for i in chancy)
    for index in chancy:
        if low or failures[name := rows[index].name] <= max(1, calls[name] / 2):
            rows[index] = _left_out(rows[index])
    return rows


def _left_out(row: Comparison) -> Comparison:
    allowance = min(row.allowance, LOW_PRECISION.cap)
    return replace(row, error=0.0, allowance=allowance, problem=None, judgeable=False)
