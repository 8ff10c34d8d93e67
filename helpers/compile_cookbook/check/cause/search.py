"""Narrowing down a fault that needs compile, by running again with one thing changed.

torch's CompilerBisector tries the same sequence of backends, but it works in one process, takes
dozens of runs, and does not cover the cache or DDPOptimizer. Only its switch for the backend is
used here.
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
from ..faults import REUSED_GRAPH, STALE_CACHE, Fault
from . import location

_NO_SPLIT = Setting("torch._dynamo.config", "optimize_ddp", False)


class Experiments(Protocol):
    """The further runs that the search can ask for."""

    def passes(self, change: CompilerChange) -> bool | None:
        """Say whether the check passes with `change`, or return None if the run cannot tell."""

    def probe(self, step: int, *, compiled: bool) -> Recording: ...


@dataclass(frozen=True)
class Found:
    cause: Cause
    fault: Fault | None  # This is None if no known fault matches, or if its remedy failed.
    culprit: Comparison | None  # This is the failed comparison nearest the cause.


def describe(change: CompilerChange) -> str:
    """Spell a change as a user would write it in a script."""
    parts = [f'backend="{change.backend}"'] if change.backend else []
    if change.eager_module:
        parts.append(f"@torch.compiler.disable on the forward of {change.eager_module}")
    if change.floats_as_tensors:
        parts.append("each Python float passed to compiled code as a tensor")
    if change.eager_for_input_gradients:
        parts.append("the calls whose input requires a gradient left uncompiled")
    if change.empty_cache:
        parts.append("an empty compile cache")
    return " and ".join([*parts, *map(str, change.settings)])


def _stages(
    compiled_run: Recording, eager_run: Recording
) -> list[tuple[CompilerPart, CompilerChange]]:
    """List changes that each turn off one more part of the compiler, until only Dynamo is left."""
    facts, backends = eager_run.ranks[0], set(compiled_run.backends)
    split = any(len(pieces) > 1 for one in compiled_run.ranks for pieces in one.splits)
    may_split = bool(compiled_run.failures) and facts.uses_ddp and facts.optimize_ddp is not False
    no_split = (_NO_SPLIT,) if backends and (split or may_split) else ()
    stages = [(CompilerPart.CACHE, NO_CACHE)] if Event.CACHE_HIT in compiled_run.events else []
    if no_split:
        stages.append((CompilerPart.DDP_OPTIMIZER, CompilerChange(no_split)))
    if backends - {"eager", "aot_eager"}:
        part = CompilerPart.INDUCTOR if "inductor" in backends else CompilerPart.BACKEND
        stages.append((part, CompilerChange(no_split, "aot_eager")))
    if backends != {"eager"}:
        stages.append((CompilerPart.AOT_AUTOGRAD, CompilerChange(no_split, "eager")))
    return stages


def _bisect(
    stages: Sequence[tuple[CompilerPart, CompilerChange]],
    passes: Callable[[CompilerChange], bool | None],
) -> tuple[CompilerPart | None, CompilerChange | None]:
    """Find the first stage at which the check passes, and return its part and its change.

    If none passes, Dynamo is at fault. If a run gives no answer, the part is None.
    """
    low, high = 0, len(stages)
    while low < high:
        middle = (low + high) // 2
        if (passed := passes(stages[middle][1])) is None:
            return None, stages[high][1] if high < len(stages) else None
        low, high = (low, middle) if passed else (middle + 1, high)
    return stages[low] if low < len(stages) else (CompilerPart.DYNAMO, None)


def _wrong_at(culprit: Comparison, evidence: Evidence) -> list[Comparison]:
    """Return the failed comparisons that have the same step and kind as `culprit`."""
    rows = (row for row in evidence.comparisons if row.failed and row.name != TYPICAL)
    return [row for row in rows if (row.step, row.kind) == (culprit.step, culprit.kind)]


def _locate(
    culprit: Comparison, evidence: Evidence, experiments: Experiments, *, probe: bool
) -> Cause:
    """Find the module where the fault starts. With `probe`, run again to watch each module."""
    found, order = None, list[Probe]()
    if probe and culprit.kind != "update":
        have, want = (experiments.probe(culprit.step, compiled=on) for on in (True, False))
        low_precision = bool(coarsest_rounding(evidence.compiled_run.steps))
        order = want.probes[culprit.rank]
        pairs = zip(have.probes, want.probes, strict=True)
        differences = (location.by_probes(own, eager, low_precision) for own, eager in pairs)
        # Take the first rank that differs. A rank whose own passes are correct gets wrong gradients
        # only through the all-reduce, which the probes do not see.
        found = next(filter(None, differences), None)
    found = found or location.by_parameters(_wrong_at(culprit, evidence), order) or Cause()
    assert evidence.eager_run is not None
    inspection = evidence.eager_run.inspections[culprit.rank]
    return (
        found
        if found.module is None
        else replace(found, where=location.place(found.module, inspection))
    )


def _nearest(culprit: Comparison, evidence: Evidence, module: str | None) -> Comparison:
    """Return a failed comparison inside `module` if there is one, and otherwise `culprit`."""
    if module is None or culprit.name == TYPICAL or culprit.kind == "output":
        return culprit
    inside = (row for row in _wrong_at(culprit, evidence) if location.is_inside(row.name, module))
    return next(inside, culprit)


def search(
    decision: Decision, evidence: Evidence, fault: Fault | None, experiments: Experiments
) -> Found:
    """Find the part of the compiler and the module at fault, and the smallest change that helps."""
    assert evidence.eager_run is not None
    trials: list[Trial] = []

    def passes(change: CompilerChange) -> bool | None:
        trials.append(Trial(describe(change), experiments.passes(change)))
        return trials[-1].passed

    while fault and fault.remedy and not passes(fault.remedy[1]):
        fault = fault.otherwise
    remedy = fault.remedy if fault else None
    part, change = remedy or _bisect(_stages(evidence.compiled_run, evidence.eager_run), passes)
    if part is CompilerPart.CACHE and not remedy:
        # Deleting the cache does not help if the run itself writes the entry that it misuses.
        is_stale = passes(empty := CompilerChange(empty_cache=True))
        fault, change = (STALE_CACHE, empty) if is_stale else (REUSED_GRAPH, change)
    culprit = decision.culprit
    if fault and fault.at:
        cause = fault.at
    elif not culprit:
        cause = Cause(where=decision.failures[0].where)
    else:
        # Probes change the graph's cache key, so a probed run would not hit the stale entry.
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
