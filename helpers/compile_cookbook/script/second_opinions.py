"""Faults that agreement with eager does not rule out. Each is shown by a second compiled run."""

from dataclasses import replace

from ..core.recording import NO_CACHE, Event, Recording
from ..core.results import Comparison
from ..diagnose.faults import BACKWARD_AUTOCAST, STALE_CACHE, Fault
from ..judge.allowance import against_control, between_ranks
from ..judge.decide import decide, first_finding
from ..judge.runs import compare_runs
from .inquiry import Findings, compare
from .runs import Runs


def _with_fault(found: Findings, rows: list[Comparison], fault: Fault) -> Findings:
    if not first_finding(rows):
        return found
    return replace(found, evidence=replace(found.evidence, comparisons=rows), fault=fault)


def _float32_region(runs: Runs, found: Findings, control: Recording) -> Findings:
    """Its bf16 gradients can be as close to eager's as any bf16 gradient is."""
    assert BACKWARD_AUTOCAST.remedy is not None
    steps, change = found.evidence.subject.steps, BACKWARD_AUTOCAST.remedy[1]
    cured = runs.following("with a change", compiled=True, change=change)
    if cured.failures or decide(compare(runs, cured, control).evidence).verdict != "pass":
        return found
    rows = compare_runs(steps, cured.steps, against_control(steps))
    if not first_finding(rows):
        return found
    # Two equal runs must agree first, which on a GPU they need not.
    again = runs.following("as written again", compiled=True)
    noise = [again.steps] * bool(again.steps)
    if first_finding(compare_runs(again.steps, steps, against_control(steps))):
        rows = compare_runs(cured.steps, steps, against_control(steps), noise)
    return _with_fault(found, rows, BACKWARD_AUTOCAST)


def _stale_cache(runs: Runs, found: Findings) -> Findings:
    """With `fallback_random`, the run as written had another key than a plain launch has."""
    cached = runs.following("with the cache", compiled=True, fallback_random="never")
    if Event.CACHE_HIT not in cached.events:
        return found
    fresh_run = {"compiled": True, "fallback_random": "never", "change": NO_CACHE}
    fresh = runs.following("with no cache", **fresh_run)
    if not fresh.steps:
        return found
    if cached.failures and not fresh.failures:
        return replace(found, evidence=replace(found.evidence, subject=cached), fault=STALE_CACHE)
    precision = replace(between_ranks(fresh.steps), zero=against_control(fresh.steps).zero)
    rows = compare_runs(cached.steps, fresh.steps, precision)
    if first_finding(rows):  # Two equal runs need not agree on a GPU.
        again = runs.following("with no cache again", **fresh_run)
        rows = compare_runs(cached.steps, fresh.steps, precision, [again.steps])
    return _with_fault(found, rows, STALE_CACHE)


def second_opinions(runs: Runs, found: Findings) -> Findings:
    subject, control = found.evidence.subject, found.evidence.control
    if not control or decide(found.evidence).verdict != "pass":
        return found
    if Event.FLOAT32_REGION in subject.events:
        found = _float32_region(runs, found, control)
    if Event.CACHE_PASSED_OVER in subject.events and not found.fault:
        found = _stale_cache(runs, found)
    return found
