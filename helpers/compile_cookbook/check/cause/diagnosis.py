"""Finding the fault behind a verdict, with further runs if they can narrow it down."""

from dataclasses import dataclass, replace

from ...core.recording import Recording
from ...instrument.changes import CompilerChange, ProbeModules, RunToStep
from .. import faults
from ..asking import CauseSearch, Compared, Diagnosis
from ..comparison import compare
from ..second_opinions import with_other_calls
from .search import search


@dataclass(frozen=True)
class _Experiments:
    """Runs the job again on behalf of `search`. See `search.Experiments`."""

    compared: Compared

    def passes(self, change: CompilerChange) -> bool | None:
        check, failed = self.compared.pair.check, self.compared.pair.compiled
        # The comparison has already tried this fault's remedy, so no further run is needed.
        if (known := self.compared.numbers.fault) and known.remedy:
            return change == known.remedy[1]
        spec = replace(
            check.compiled_again("with a change", change), follows=check.compiled.follows
        )
        if failed.failures:
            spec = spec.changed(RunToStep(1 + max(len(facts.losses) for facts in failed.ranks)))
        if (run := check.runs.get(spec)).failures:
            # A different error does not show whether the change fixed the original one.
            same_error = (
                failed.failures and failed.failures[0].exception == run.failures[0].exception
            )
            return False if same_error and not run.timed_out else None
        compared = with_other_calls(compare(check.baseline.pair(check.with_compiled(spec))))
        return {"pass": True, "mismatch": False}.get(compared.decision.verdict)

    def probe(self, step: int, *, compiled: bool) -> Recording:
        check = self.compared.pair.check
        again = check.compiled_again if compiled else check.eager_again
        return check.runs.get(again("watching each module", ProbeModules(step)))


def diagnose(compared: Compared) -> Diagnosis:
    """Match a failure with the known faults, and search further if only compile shows it."""
    check, decision, evidence = compared.pair.check, compared.decision, compared.evidence
    if blamed := check.blame_surroundings(decision, evidence):
        return blamed
    if check.cause_search is CauseSearch.NONE:
        return Diagnosis(decision)
    fault = compared.numbers.fault or faults.recognise(
        decision, evidence, same_forward=compared.numbers.same_forward, is_script=check.is_script
    )
    only_with_compile = decision.without_compile_too is False and decision.verdict != "timeout"
    may_search = check.cause_search is CauseSearch.FURTHER_RUNS and only_with_compile
    # A page shows many errors on purpose. If one is known by its message, no run would add to that.
    is_known_error = bool(fault and decision.failures) and not check.is_script
    if not may_search or is_known_error or (fault and not fault.is_compilers_fault):
        return Diagnosis(decision, fault)
    runs_before = len(check.runs)
    found = search(decision, evidence, fault, _Experiments(compared))
    cause = replace(found.cause, runs=len(check.runs) - runs_before)
    fault = found.fault or (faults.UNKNOWN if decision.culprit else None)
    return Diagnosis(replace(decision, culprit=found.culprit), fault, cause)
