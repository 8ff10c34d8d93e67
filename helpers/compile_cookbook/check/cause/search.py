"""Narrowing a fault that needs compile, by running the script again with one thing changed.

torch's CompilerBisector walks the same ladder of backends, but in one process, in dozens of runs,
and without the cache or DDPOptimizer. Only its switch for the backend is used here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ...core.formats.results import Cause, Comparison, CompilerPart, Trial
from ...core.observations import Probe
from ...core.recording import Event, Recording
from ...instrument.changes import NO_CACHE, CompilerChange, Setting
from ...judge.decide import Decision, Evidence
from ...judge.factor import TYPICAL
from ...judge.tolerances import coarsest_rounding
from ..faults import Fault
from . import location

_NO_SPLIT = Setting("torch._dynamo.config", "optimize_ddp", False)


class Experiments(Protocol):
    def passes(self, change: CompilerChange) -> bool | None:
        """Whether the check passes with `change`. None if it gives no verdict on the fault."""

    def probe(self, step: int, *, compiled: bool) -> Recording: ...


@dataclass(frozen=True)
class Found:
    cause: Cause
    fault: Fault | None  # The known fault, unless its own remedy failed.
    culprit: Comparison | None  # The finding that is nearest the cause.


def describe(change: CompilerChange) -> str:
    """As a user would write it."""
    parts = [f'backend="{change.backend}"'] if change.backend else []
    if change.eager_module:
        parts.append(f"@torch.compiler.disable on the forward of {change.eager_module}")
    return " and ".join([*parts, *map(str, change.settings)])


def _ladder(
    compiled_run: Recording, eager_run: Recording
) -> list[tuple[CompilerPart, CompilerChange]]:
    """Each rung takes away one more part of the compiler. What is left at the end is Dynamo."""
    facts, backends = eager_run.ranks[0], set(compiled_run.backends)
    split = any(len(pieces) > 1 for one in compiled_run.ranks for pieces in one.splits)
    may_split = bool(compiled_run.failures) and facts.uses_ddp and facts.optimize_ddp is not False
    below = (_NO_SPLIT,) if backends and (split or may_split) else ()
    rungs = [(CompilerPart.CACHE, NO_CACHE)] if Event.CACHE_HIT in compiled_run.events else []
    if below:
        rungs.append((CompilerPart.DDP_OPTIMIZER, CompilerChange(below)))
    if backends - {"eager", "aot_eager"}:
        part = CompilerPart.INDUCTOR if "inductor" in backends else CompilerPart.BACKEND
        rungs.append((part, CompilerChange(below, "aot_eager")))
    if backends != {"eager"}:
        rungs.append((CompilerPart.AOT_AUTOGRAD, CompilerChange(below, "eager")))
    return rungs


def _bisect(
    rungs: Sequence[tuple[CompilerPart, CompilerChange]],
    passes: Callable[[CompilerChange], bool | None],
) -> tuple[CompilerPart | None, CompilerChange | None]:
    low, high = 0, len(rungs)
    while low < high:
        middle = (low + high) // 2
        if (passed := passes(rungs[middle][1])) is None:
            return None, rungs[high][1] if high < len(rungs) else None
        low, high = (low, middle) if passed else (middle + 1, high)
    return rungs[low] if low < len(rungs) else (CompilerPart.DYNAMO, None)


def _wrong_at(culprit: Comparison, evidence: Evidence) -> list[Comparison]:
    rows = (row for row in evidence.comparisons if row.failed and row.name != TYPICAL)
    return [row for row in rows if (row.step, row.kind) == (culprit.step, culprit.kind)]


def _locate(
    culprit: Comparison, evidence: Evidence, experiments: Experiments, *, probe: bool
) -> Cause:
    found, order = None, list[Probe]()
    if probe and culprit.kind != "update":
        have, want = (experiments.probe(culprit.step, compiled=on) for on in (True, False))
        low, order = bool(coarsest_rounding(evidence.compiled_run.steps)), want.probes[culprit.rank]
        pairs = zip(have.probes, want.probes, strict=True)
        departures = (location.by_probes(own, eager, low) for own, eager in pairs)
        # A rank whose own pass is sound gets its peers' fault only through the all-reduce.
        found = next(filter(None, departures), None)
    found = found or location.by_parameters(_wrong_at(culprit, evidence), order) or Cause()
    assert evidence.eager_run is not None
    inspection = evidence.eager_run.inspections[culprit.rank]
    return (
        found
        if found.module is None
        else replace(found, where=location.place(found.module, inspection))
    )


def _nearest(culprit: Comparison, evidence: Evidence, module: str | None) -> Comparison:
    if module is None or culprit.name == TYPICAL:
        return culprit
    inside = (row for row in _wrong_at(culprit, evidence) if location.is_inside(row.name, module))
    return next(inside, culprit)


def search(
    decision: Decision, evidence: Evidence, fault: Fault | None, experiments: Experiments
) -> Found:
    assert evidence.eager_run is not None
    trials: list[Trial] = []

    def passes(change: CompilerChange) -> bool | None:
        trials.append(Trial(describe(change), experiments.passes(change)))
        return trials[-1].passed

    if fault and fault.remedy and not passes(fault.remedy[1]):
        fault = None
    remedy = fault.remedy if fault else None
    part, change = remedy or _bisect(_ladder(evidence.compiled_run, evidence.eager_run), passes)
    culprit = decision.culprit
    if fault and fault.at:
        cause = fault.at
    elif not culprit:
        cause = Cause(where=decision.failures[0].where)
    else:
        # A probed graph has another key, so it would not get the stale entry.
        cause = _locate(culprit, evidence, experiments, probe=part is not CompilerPart.CACHE)
        culprit = _nearest(culprit, evidence, cause.module)
    loses_backend = not change or change.backend
    if (
        cause.module
        and loses_backend
        and passes(smaller := CompilerChange(eager_module=cause.module))
    ):
        change = smaller
    cause = replace(cause, part=part, change=describe(change) if change else None, trials=trials)
    return Found(cause, fault, culprit)
