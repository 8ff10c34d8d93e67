"""The order in which `advise` tries its candidates, and which of them it keeps."""

import statistics
from collections.abc import Callable, Iterable

from ..core.formats.advice import (
    LEAST_GAIN,
    Candidate,
    Confirmation,
    Row,
    choose,
    gain_of,
    is_for_debugging,
    is_one_sided,
)
from ..report.result import Result
from ..report.sentences import advice as wording
from .evidence import REASONS, Seen
from .plans import NEED_COMPILE, Plan, Script
from .source import CannotEdit
from .trials import Trial, Trials

_CONFIRMING_LAUNCHES = 3
# Each of these changes shortens one part of a step, and must save this share of the step there.
_SHORTENS: dict[Candidate | None, tuple[str, float]] = {
    Candidate.FUSED: ("optimizer", 0.01),
    Candidate.BUCKETS: ("communication", 0.05),
}
_WRAPPING = (Candidate.INSIDE_DDP, Candidate.AROUND_DDP)


def _recompiles(row: Row) -> int:
    return max((len(facts.recompiles) for facts in row.ranks), default=0)


def _is_faster(row: Row, before: Row) -> bool:
    """Small gains add up, so the bar is lower than for the claim that the whole patch is faster."""
    ratios = row.ratios_to(before)
    return bool(ratios) and statistics.median(ratios) < 1 - LEAST_GAIN / 2 and is_one_sided(ratios)


def _has_shortened_its_part(row: Row, before: Row) -> bool:
    """A machine's speed drifts between runs, which can hide a gain in one small part of a step."""
    if not (row.candidate and row.breakdown and before.breakdown):
        return False
    part, least = _SHORTENS[row.candidate]
    old, new = (getattr(one, part) for one in (before.breakdown, row.breakdown))
    # Smaller buckets also divide the graph, and that can cost more than it saves.
    may_cost = part == "communication" and gain_of(row.ratios_to(before)) == "slower"
    return old - new >= max(least * before.breakdown.total, old / 4) and not may_cost


def _helps(row: Row, before: Row) -> bool:
    if not row.trains_correctly or len(row.warnings) > len(before.warnings):
        return False
    saved, ratios = _recompiles(before) - _recompiles(row), row.ratios_to(before)
    if row.candidate is Candidate.DYNAMIC and saved > 0:
        # Dynamic shapes can slow a kernel down, so without times one recompile is no reason.
        return statistics.median(ratios) < 1 + LEAST_GAIN / 2 if ratios else saved > 1
    if row.candidate in _SHORTENS and _has_shortened_its_part(row, before):
        return True
    return saved >= 0 and _is_faster(row, before)


class Search:
    """Every method may raise OutOfTime. What was found until then stays in the attributes."""

    def __init__(self, script: Script, trials: Trials, *, on_gpus: bool) -> None:
        self._script, self._trials, self._on_gpus = script, trials, on_gpus
        self.tried: list[Trial] = []
        # Each of these adds one change to the one before it. The last one is the advice.
        self.kept: list[Trial] = []
        self.not_tried: dict[Candidate, str] = {}
        self.checked: list[str] = []
        self.full_checks: list[Result] = []
        self.confirmation: Confirmation | None = None
        self._may_try_others = True

    def run(self, after_placing: Callable[[], None]) -> None:
        self._place(self._script.placements())
        if self.kept:
            unneeded = "compiling in place works, and leaves the checkpoint's keys as they are"
            self.not_tried |= dict.fromkeys(_WRAPPING, unneeded)
        else:
            self._place(_WRAPPING)
        if self.kept:
            after_placing()
            self._leave_compile_out_if_slower()
            for change in REASONS:
                self._try_if_promising(change)
            self._try_without_compile()

    def run_only(self, candidate: Candidate) -> None:
        """A change is tried on the script as it is, with compile added if the change needs it."""
        has_own = bool(self._script.sites.own_compiles)
        self._may_try_others = False
        if has_own:
            self._place([Candidate.AS_WRITTEN])
        if candidate is Candidate.AS_WRITTEN:
            return
        if candidate not in REASONS:
            trial = self._attempt(Plan(candidate), candidate)
            self.kept = [trial] if trial and trial.row.trains_correctly else []
            return
        for placement in self._script.placements() if candidate in NEED_COMPILE else ():
            if not self.kept and placement not in (Candidate.AS_WRITTEN, Candidate.FRAMEWORK):
                self._place([placement])
        if not self.kept and candidate in NEED_COMPILE:
            return
        before = self.kept[-1] if self.kept else None
        plan = before.plan if before else Plan(Candidate.NO_COMPILE)
        trial = self._attempt(plan.plus(candidate), candidate, before)
        if not (trial and trial.row.trains_correctly):
            self.kept = []
        elif not (before and trial.row.seconds) or _helps(trial.row, before.row):
            self.kept.append(trial)

    @property
    def original(self) -> Trial | None:
        """The trial of the script as it is, if that compiles something."""
        return next((one for one in self.tried if one.plan == Plan(Candidate.AS_WRITTEN)), None)

    def _attempt(
        self, plan: Plan, candidate: Candidate, before: Trial | None = None, why: str = ""
    ) -> Trial | None:
        try:
            patch = self._script.patch(plan)
        except CannotEdit as error:
            self.not_tried[candidate] = str(error)
            return None
        name = wording.title(candidate, self._script.bucket_megabytes)
        row = Row(name, candidate=candidate, builds_on=before.row.name if before else "")
        row.why_tried, row.has_no_compile = why, plan.placement is Candidate.NO_COMPILE
        self.tried.append(trial := self._trials.attempt(plan, patch, row))
        if plan == Plan(Candidate.AS_WRITTEN) and row.verdict == "not_compiled":
            used = (facts.compiled_share or facts.gave_up for facts in row.ranks)
            self._script.keeps_own_compiles = not any(used)
        return trial

    def _place(self, placements: Iterable[Candidate]) -> None:
        for placement in placements:
            self._attempt(Plan(placement), placement)
            self._keep_the_best_placement()

    def _keep_the_best_placement(self) -> None:
        best = choose([one.row for one in self.tried if not one.row.builds_on])
        self.kept = [one for one in self.tried if one.row is best]

    def _leave_compile_out_if_slower(self) -> None:
        """The other changes may still help, so they are then tried on the eager script."""
        row, change = self.kept[-1].row, Candidate.NO_COMPILE
        if row.gain != "slower" or is_for_debugging(self._script.backend):
            return
        if statistics.median(row.ratios) > 1 + LEAST_GAIN:
            trial = self._attempt(Plan(change), change, why="compile made a step slower")
            if trial and trial.row.trains_correctly:
                self.kept = [trial]

    def _try_if_promising(self, change: Candidate) -> None:
        best = self.kept[-1]
        if best.row.has_no_compile and change in NEED_COMPILE:
            self.not_tried[change] = "compile made a step slower"
            return
        seen = Seen(self._script, best.plan, best.row, best.times, self._on_gpus)
        is_promising, why = REASONS[change](seen)
        if not is_promising:
            self.not_tried[change] = why
            return
        trial = self._attempt(best.plan.plus(change), change, best, why)
        if trial and _helps(trial.row, best.row):
            self.kept.append(trial)
            if not _is_faster(trial.row, best.row):
                trial.row.why_kept = wording.why_kept(change)

    def _try_without_compile(self) -> None:
        """The other changes may be all that helps, and the script's own compile may cost time."""
        first, best, change = self.kept[0], self.kept[-1], Candidate.NO_COMPILE
        plan, has_own = best.plan.plus(change), bool(self._script.sites.own_compiles)
        if any(trial.row.has_no_compile for trial in self.tried):
            return
        if first.row.gain in ("faster", "not timed") or is_for_debugging(self._script.backend):
            return
        if not plan.changes:
            return
        trial = self._attempt(plan, change, best, "compile alone gained nothing")
        if trial and trial.row.trains_correctly and trial.row.seconds:
            row = trial.row
            if _is_faster(row, best.row) if has_own else not _is_faster(best.row, row):
                self.kept.append(trial)

    def check_the_patch(self) -> None:
        """Check the best patch in full. If it fails, drop its last change and try again."""
        while self.kept and not self._holds(trial := self.kept[-1]):
            self.kept.pop()
            if self.full_checks[-1].without_compile_too and trial.row.verdict != "error":
                self.kept.clear()  # The script is wrong without compile too, whatever the patch.
            elif not self.kept and self._may_try_others:
                self._keep_the_best_placement()
                if not (self.kept or trial.plan.placement in _WRAPPING):
                    self.not_tried = {c: w for c, w in self.not_tried.items() if c not in _WRAPPING}
                    self._place(_WRAPPING)

    def _holds(self, trial: Trial) -> bool:
        row, self.checked = trial.row, []
        self.full_checks.append(result := self._trials.check_in_full(trial))
        row.verdict, row.reason = result.verdict, result.reason
        of_timing = [one for one in row.warnings if one.startswith(wording.timed_run_failed(""))]
        row.warnings = [*(warning.message for warning in result.warnings), *of_timing]
        if not row.trains_correctly:
            return False
        self.checked = [wording.checked_in_full(result, has_patch=bool(row.patch))]
        if not row.patch:
            return True
        works, error = self._trials.in_one_process(trial)
        if works is False:
            row.verdict, row.reason, self.checked = "error", wording.fails_alone(error), []
            return False
        self.checked.append(wording.in_one_process(error))
        return True

    def confirm(self) -> None:
        """Time the patch again in new launches, since the search favours a lucky measurement."""
        if not (self.kept and (best := self.kept[-1]).row.patch):
            return
        original = self.original.row if self.original else self._trials.eager
        ratios = best.row.ratios_to(original)
        if gain_of(ratios) == "not timed" or (
            len(self.kept) == 1 and statistics.median(ratios) > 1
        ):
            return
        self.confirmation = Confirmation()
        for _ in range(_CONFIRMING_LAUNCHES):
            if error := self._trials.time_again(best, self.original, self.confirmation):
                best.row.warnings.append(wording.timed_run_failed(error))
                best.row.not_timed, self.confirmation = f"its run stopped: {error}", None
                return
