"""Faults that agreement with the baseline does not rule out. Each is shown by a further run."""

from dataclasses import replace

from ..core.formats.results import Comparison
from ..core.recording import Event
from ..instrument.changes import NO_CACHE, DrawLikeEager, LowPrecisionNoise, RoundingNoise
from ..judge.calls import compare_calls
from ..judge.decide import first_finding
from ..judge.runs import compare_runs
from ..judge.tolerances import against_eager, between_ranks, coarsest_rounding
from .asking import Compared
from .comparison import compare
from .faults import BACKWARD_AUTOCAST, STALE_CACHE, Fault


def with_second_opinions(compared: Compared) -> Compared:
    events = compared.pair.compiled.events
    if Event.FLOAT32_REGION in events and compared.decision.verdict == "pass":
        compared = _float32_region(compared)
    if Event.CACHE_PASSED_OVER in events and compared.decision.verdict == "pass":
        compared = _stale_cache(compared)
    return with_other_calls(compared)


def _with_fault(compared: Compared, rows: list[Comparison], fault: Fault) -> Compared:
    if not first_finding(rows):
        return compared
    return replace(compared, numbers=replace(compared.numbers, comparisons=rows, fault=fault))


def with_other_calls(compared: Compared) -> Compared:
    """One process replays only a recipe's training, so the eager run judges its other calls."""
    check, steps = compared.pair.check, compared.pair.compiled.steps
    calls = (call for ranks in steps for step in ranks for call in step.calls.values())
    is_needed = any(call.changes or not call.is_training for call in calls)
    if check.is_script or not is_needed or compared.decision.verdict != "pass":
        return compared
    eager, rounded = compared.pair.eager or check.runs.get(check.eager), []
    rows = compare_calls(steps, eager.steps)
    low = [LowPrecisionNoise()] if coarsest_rounding(steps) else []
    for noise in (*low, RoundingNoise(1), RoundingNoise(-1)):
        if first_finding(rows):
            rounded.append(check.runs.get(check.eager_again("with other rounding", noise)).steps)
            rows = compare_calls(steps, eager.steps, rounded)
    pair = replace(compared.pair, eager=eager) if first_finding(rows) else compared.pair
    numbers = replace(compared.numbers, comparisons=[*compared.numbers.comparisons, *rows])
    return replace(compared, pair=pair, numbers=numbers)


def _float32_region(compared: Compared) -> Compared:
    """A float32 region may get bf16 gradients, which are within a bf16 tolerance of eager's."""
    assert BACKWARD_AUTOCAST.remedy is not None
    check, steps = compared.pair.check, compared.pair.compiled.steps
    cured_check = check.with_compiled(
        check.compiled_again("with a change", BACKWARD_AUTOCAST.remedy[1])
    )
    cured = compare(check.baseline.pair(cured_check))
    if cured.decision.verdict != "pass":
        return compared
    rows = compare_runs(steps, cured.pair.compiled.steps, against_eager(steps))
    if not first_finding(rows):
        return compared
    # Two equal runs must agree first, which on a GPU they need not.
    again = check.runs.get(replace(check.compiled_again("as written again"), repetition=1))
    if first_finding(compare_runs(again.steps, steps, against_eager(steps))):
        rows = compare_runs(cured.pair.compiled.steps, steps, against_eager(steps), [again.steps])
    return _with_fault(compared, rows, BACKWARD_AUTOCAST)


def _stale_cache(compared: Compared) -> Compared:
    """With `fallback_random`, the compiled run had another cache key than a plain launch has."""
    check = compared.pair.check
    cached = check.runs.get(check.compiled_again("with the cache").without(DrawLikeEager))
    if Event.CACHE_HIT not in cached.events:
        return compared
    without_cache = check.compiled_again("with no cache", NO_CACHE).without(DrawLikeEager)
    if not (fresh := check.runs.get(without_cache)).steps:
        return compared
    if cached.failures and not fresh.failures:
        pair = replace(compared.pair, compiled=cached)
        return replace(compared, pair=pair, numbers=replace(compared.numbers, fault=STALE_CACHE))
    precision = replace(between_ranks(fresh.steps), zero=against_eager(fresh.steps).zero)
    rows = compare_runs(cached.steps, fresh.steps, precision)
    if first_finding(rows):  # Two equal runs need not agree on a GPU.
        again = check.runs.get(replace(without_cache, label="with no cache again", repetition=1))
        rows = compare_runs(cached.steps, fresh.steps, precision, [again.steps])
    return _with_fault(compared, rows, STALE_CACHE)
