"""The further runs that `diagnose` asks for, and the diagnosis that they lead to."""

import re
from dataclasses import dataclass, replace

from ..core.recording import Change, Recording
from ..core.results import Cause, Obstacle, Part, Remark
from ..diagnose import faults, gpus
from ..diagnose.faults import Fault
from ..diagnose.narrow import narrow
from ..judge.decide import Decision, Evidence, decide
from ..sandbox.protection import Interference
from .inquiry import Findings, compare
from .runs import Runs

_ABOUT_A_FILE = re.compile("permission denied|read-only file system|CalledProcessError", re.I)
_ABOUT_THE_NETWORK = re.compile(
    r'File "(urllib|http|requests|aiohttp|botocore|huggingface_hub)|Network is unreachable'
)


@dataclass(frozen=True)
class Diagnosis:
    decision: Decision
    fault: Fault | None = None
    cause: Cause | None = None


@dataclass(frozen=True)
class _Experiments:
    runs: Runs
    found: Findings

    def passes(self, change: Change) -> bool | None:
        evidence = self.found.evidence
        assert evidence.control is not None
        if (shown := self.found.fault) and shown.remedy:  # A second opinion has run its remedy.
            return change == shown.remedy[1]
        run_to = 1 + _steps_taken(evidence) if evidence.subject.failures else 0
        run = self.runs.following("with a change", compiled=True, change=change, run_to=run_to)
        if run.failures:  # Another error than the one in question says nothing of that.
            same = [f.exception for f in evidence.subject.failures[:1]] == [
                run.failures[0].exception
            ]
            return False if same and not run.timed_out else None
        verdict = decide(compare(self.runs, run, evidence.control).evidence).verdict
        return {"pass": True, "mismatch": False}.get(verdict)

    def probe(self, step: int, *, compiled: bool) -> Recording:
        return self.runs.following("watching each module", compiled=compiled, probe_step=step)


def _steps_taken(evidence: Evidence) -> int:
    return max(len(facts.losses) for facts in evidence.subject.ranks)


def _for_lack_of_a_gpu(decision: Decision, rehearsed: bool) -> Diagnosis | None:
    failure = decision.failures[0]
    if rehearsed and (what := gpus.needs_a_gpu(failure)):
        obstacle = Remark(Obstacle.NEEDS_GPU, what=what, failure=failure)
        return Diagnosis(Decision("unsupported", obstacle=obstacle))
    if not rehearsed and decision.without_compile_too and gpus.mentions_a_gpu(failure):
        return Diagnosis(decision, faults.NO_GPU)
    return None


def _because_of_the_sandbox(decision: Decision, found: Interference) -> Diagnosis | None:
    """A job that failed after the sandbox interfered may be fine in a plain launch.

    If only the compiled run failed, its own error must point at the sandbox.
    """
    failure = decision.failures[0]
    text = f"{failure.summary}\n{failure.story}"
    fails_anyway = decision.without_compile_too is not False
    if found.refused and (fails_anyway or _ABOUT_A_FILE.search(text)):
        obstacle = Remark(Obstacle.WRITE_REFUSED, files=found.refused, failure=failure)
    elif found.stopped and (fails_anyway or _ABOUT_THE_NETWORK.search(text)):
        obstacle = Remark(Obstacle.NEEDS_NETWORK, stopped=found.stopped, failure=failure)
    else:
        return None
    return Diagnosis(Decision("inconclusive", obstacle=obstacle))


def diagnose(runs: Runs, found: Findings, *, further_runs: bool, has_gpus: bool) -> Diagnosis:
    decision, rehearsed = decide(evidence := found.evidence), runs.request.rehearse
    without_gpus = decision.verdict == "error" and (rehearsed or not has_gpus)
    if without_gpus and (lack := _for_lack_of_a_gpu(decision, rehearsed)):
        return lack
    if decision.failures and (
        blocked := _because_of_the_sandbox(decision, runs.sandbox.in_failed_runs)
    ):
        return blocked
    if not (rehearsed or has_gpus) and any(map(gpus.mentions_a_gpu, runs.last_output[:1])):
        return Diagnosis(decision, faults.NO_GPU)
    fault = found.fault or faults.recognise(decision, evidence, same_forward=found.same_forward)
    only_with_compile = decision.without_compile_too is False and decision.verdict != "timeout"
    if not (further_runs and only_with_compile) or (fault and not fault.narrow):
        return Diagnosis(decision, fault)
    before = runs.count
    narrowed = narrow(decision, evidence, fault, _Experiments(runs, found))
    cause = replace(narrowed.cause, runs=runs.count - before)
    fault = faults.STALE_CACHE if cause.part is Part.CACHE else narrowed.fault
    fault = fault or (faults.UNKNOWN if decision.culprit else None)
    return Diagnosis(replace(decision, culprit=narrowed.culprit), fault, cause)
