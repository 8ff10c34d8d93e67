"""This module makes the runs that time and check one plan."""

import re
import statistics
from dataclasses import astuple, dataclass, replace

from ..check.asking import CauseSearch, Check
from ..core.formats.advice import (
    LEAST_ROUNDS,
    Breakdown,
    Candidate,
    Confirmation,
    Row,
    is_for_debugging,
    steps_in_a_round,
)
from ..core.formats.results import RankFacts
from ..core.placements import Times
from ..core.recording import Recording
from ..core.spec import RankChange, RunSpec
from ..core.system.paths import portable
from ..instrument.changes.one_rank import OneRank
from ..report.result import Result
from ..report.sentences.advice import timed_run_failed
from ..script.session import Session
from ..script.surroundings import avoid_cpu_kernels_that_fail
from .changes import OwnCache, TimeSteps, UseBackend
from .plans import Plan
from .source import Patch


@dataclass(frozen=True)
class Trial:
    plan: Plan
    patch: Patch
    row: Row
    result: Result
    times: list[Times]  # One for each rank. It is empty if the plan was not timed.


def _rounds(times: list[Times]) -> list[float]:
    """The ranks wait for each other, so their mean is the job's pace even if one of them lags."""
    steps = [statistics.fmean(step) for step in zip(*(one.steps for one in times), strict=False)]
    size = steps_in_a_round(max(one.loader_workers for one in times))
    starts = range(0, len(steps) - size + 1, size)
    return [statistics.fmean(steps[start : start + size]) for start in starts]


def _mean_breakdown(times: list[Times]) -> Breakdown | None:
    found = [astuple(one.breakdown) for one in times if one.breakdown]
    return Breakdown(*map(statistics.fmean, zip(*found, strict=True))) if found else None


def _failure(run: Recording) -> str:
    return run.failures[0].summary.partition("\n")[0] if run.failures else "it took no step"


def _with_original_lines(facts: RankFacts, patch: Patch) -> RankFacts:
    """The user has the script without the patch, so the advice must give that script's lines."""
    names = {file: portable(file) for file, _ in patch.files}
    places = {
        f"{names[f]}:{n}": f"{names[f]}:{old}" for (f, n), old in patch.original_lines().items()
    }
    return replace(
        facts,
        breaks=[replace(one, where=places.get(one.where, one.where)) for one in facts.breaks],
        recompiles=[replace(r, where=places.get(r.where, r.where)) for r in facts.recompiles],
    )


class Trials:
    def __init__(self, session: Session, check: Check, *, is_timed: bool) -> None:
        self._session, self._check, self.is_timed = session, check, is_timed
        self.eager = Row("eager", prefixed_keys=False)
        self.eager_times: list[Times] = []
        self._steps: int | None = None
        self._used_caches: set[Candidate] = set()

    def _changes(self, plan: Plan) -> list[RankChange]:
        """Plans with the same placement share a compile cache, which starts empty."""
        backend = self._session.request.settings.backend
        return [OwnCache(plan.placement), *([UseBackend(backend)] * is_for_debugging(backend))]

    def _bare(self, label: str, plan: Plan | None, patch: Patch | None) -> RunSpec:
        """Return a run without the changes that only a check needs. With no plan, it is eager."""
        spec = replace(self._check.eager, label=label, changes=self._check.launch_changes)
        spec = replace(spec, patched_files=patch.files if patch else ())
        return replace(spec, compiled=True).changed(*self._changes(plan)) if plan else spec

    def _timed(self, spec: RunSpec) -> Recording:
        return self._check.runs.get(spec.changed(TimeSteps(self._steps)))

    def _add_times(self, row: Row, run: Recording) -> None:
        if run.failures or not all(times.first_step for times in run.times):
            row.not_timed = f"its run stopped: {_failure(run)}"
            row.warnings.append(timed_run_failed(_failure(run)))
            return
        row.seconds, row.breakdown = _rounds(run.times), _mean_breakdown(run.times)
        row.first_step = max(times.first_step for times in run.times)
        row.peak_bytes = max(times.peak_bytes for times in run.times) or None
        if row is not self.eager:
            row.seconds = row.seconds[: len(self.eager.seconds)]
        row.eager_seconds = (row.seconds if row is self.eager else self.eager.seconds)[
            : len(row.seconds)
        ]
        if len(row.seconds) < LEAST_ROUNDS:
            row.not_timed = self.eager.not_timed or "the script takes too few optimizer steps"

    def time_eager(self) -> None:
        if self.is_timed:
            run = self._timed(self._bare("eager, timed", None, None))
            self._add_times(self.eager, run)
            self._steps = min(len(times.steps) for times in run.times) or None
            self.eager_times = run.times

    def _judge(self, check: Check, name: str) -> Result:
        result = self._session.judge(avoid_cpu_kernels_that_fail(check, self._session.request))
        return replace(result, recipe="advise", name=f"{result.name}, {name}")

    def attempt(self, plan: Plan, patch: Patch, row: Row) -> Trial:
        """Time the patched script, and compare it with the eager run of the script as it is.

        The timed run comes first, so that it measures compilation with an empty cache.
        """
        row.patch, row.places = patch.diff, patch.places
        timed = (
            self._timed(self._bare(f"{row.name}, timed", plan, patch)) if self.is_timed else None
        )
        spec = replace(self._check.compiled, label=row.name, patched_files=patch.files)
        result = self._judge(
            self._check.with_compiled(spec.changed(*self._changes(plan))), row.name
        )
        row.verdict, row.reason = result.verdict, result.reason
        row.warnings = [warning.message for warning in result.warnings]
        row.ranks = [_with_original_lines(facts, patch) for facts in result.ranks]
        row.prefixed_keys = any("OptimizedModule" in facts.nesting for facts in result.ranks)
        # A script that does not compile correctly as it is written still has a speed to improve on.
        is_original = plan == Plan(Candidate.AS_WRITTEN)
        if timed and (row.trains_correctly or (is_original and not timed.failures)):
            self._add_times(row, timed)
        if plan.placement in self._used_caches:
            row.first_step = None
        self._used_caches.add(plan.placement)
        return Trial(plan, patch, row, result, timed.times if timed else [])

    def check_in_full(self, trial: Trial) -> Result:
        """Check the patched script as `check` would, which goes further than `attempt` does."""
        check = self._session.plan_check(
            cause_search=CauseSearch.KNOWN_FAULTS,
            goes_further=True,
            patched_files=trial.patch.files,
        )
        spec = replace(check.compiled, label="the patch").changed(*self._changes(trial.plan))
        return self._judge(check.with_compiled(spec), "with the patch")

    def in_one_process(self, trial: Trial) -> tuple[bool | None, str]:
        """Return whether the patch works in one process, or None if the script itself does not.

        The script is started without a launcher, and then as one rank if it needs a launcher's
        variables. The second value is the error, if there was one.
        """
        seconds = 120 + 5 * self._check.runs.get(self._check.eager).seconds

        def error(patch: Patch | None, world_size: int | None) -> str:
            label = f"one process, {'with' if patch else 'without'} the patch"
            spec = self._bare(label, trial.plan, patch).changed(OneRank(), UseBackend("aot_eager"))
            run = self._check.runs.get(replace(spec, world_size=world_size, seconds=seconds))
            return _failure(run) if run.failures or not run.steps else ""

        found = ""
        for world_size in dict.fromkeys([None, self._check.eager.world_size and 1]):
            if not (found := error(trial.patch, world_size)):
                return True, ""
            needs_launcher = world_size is None and re.search("RANK|WORLD_SIZE|MASTER_", found)
            if not (needs_launcher or error(None, world_size)):
                return False, found
        return None, found

    def time_again(self, trial: Trial, original: Trial | None, so_far: Confirmation) -> str:
        """Add one launch of each side, and return the error if one of them fails.

        The sides change places each time, so that a drift in the machine's speed cancels out.
        """
        number = len(so_far.seconds) + 1
        new = self._bare(f"with the patch, timed again {number}", trial.plan, trial.patch)
        old = self._bare(
            f"as it is, timed again {number}", original.plan if original else None, None
        )
        order = [old, new] if number % 2 else [new, old]
        runs = {spec: self._timed(replace(spec, repetition=number)) for spec in order}
        if failed := [run for run in runs.values() if run.failures]:
            return _failure(failed[0])
        so_far.seconds.append(_rounds(runs[new].times))
        so_far.original_seconds.append(_rounds(runs[old].times))
        return ""
