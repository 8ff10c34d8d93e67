"""Failures that come from this machine or from the sandbox, and not from the script."""

import re
from dataclasses import replace

from ..check import faults
from ..check.asking import Check, Diagnosis
from ..check.cause import gpus
from ..core.formats.results import Note, Obstacle, Remark
from ..instrument.changes import WithoutInductor
from ..judge.decide import Decision, Evidence
from ..sandbox.protection import Interference, Sandbox
from .request import ScriptRequest

_ABOUT_A_FILE = re.compile("permission denied|read-only file system|CalledProcessError", re.I)
_ABOUT_THE_NETWORK = re.compile(
    r'File "(urllib|http|requests|aiohttp|botocore|huggingface_hub)|Network is unreachable'
)


def blame_surroundings(
    request: ScriptRequest, sandbox: Sandbox, has_gpus: bool, decision: Decision, evidence: Evidence
) -> Diagnosis | None:
    """Return a diagnosis if a missing GPU or the sandbox explains the outcome, or else None."""
    emulated = request.emulates_cuda
    if decision.obstacle and decision.obstacle.kind is Obstacle.OBSERVER_FAILED:
        return Diagnosis(Decision("unsupported", obstacle=decision.obstacle))
    if decision.verdict == "error":
        failure = decision.failures[0]
        if emulated and (what := gpus.needs_a_gpu(failure)):
            obstacle = Remark(Obstacle.NEEDS_GPU, what=what, failure=failure)
            return Diagnosis(Decision("unsupported", obstacle=obstacle))
        lacks_gpus = not (emulated or has_gpus)
        if lacks_gpus and decision.without_compile_too and gpus.mentions_a_gpu(failure):
            return Diagnosis(decision, faults.NO_GPU)
    if decision.failures and (blocked := _because_of_the_sandbox(decision, sandbox.in_failed_runs)):
        return blocked
    ended_early = evidence.eager_run.ended_early[:1] if evidence.eager_run else []
    if not (emulated or has_gpus) and any(map(gpus.mentions_a_gpu, ended_early)):
        return Diagnosis(decision, faults.NO_GPU)
    return None


def avoid_cpu_kernels_that_fail(check: Check, request: ScriptRequest) -> Check:
    """Leave Inductor out if its C++ does not build. A job on GPUs would never use that code."""
    if not request.emulates_cuda or check.runs.get(check.eager).failures:
        return check
    failures = check.runs.get(check.compiled).failures
    if not (failures and "CppCompileError" in failures[0].summary):
        return check
    compiled = replace(check.compiled, label="with aot_eager").changed(WithoutInductor())
    return replace(
        check.with_compiled(compiled), notes=(*check.notes, Remark(Note.WITHOUT_INDUCTOR))
    )


def _because_of_the_sandbox(decision: Decision, interference: Interference) -> Diagnosis | None:
    """Return an inconclusive verdict if the sandbox may have caused the failure.

    A job that failed after the sandbox refused a write or a connection may work in a plain launch.
    If only the compiled run failed, the sandbox is blamed only if the error is about a file or the
    network.
    """
    failure = decision.failures[0]
    text = f"{failure.summary}\n{failure.story}"
    fails_anyway = decision.without_compile_too is not False
    if interference.refused and (fails_anyway or _ABOUT_A_FILE.search(text)):
        obstacle = Remark(Obstacle.WRITE_REFUSED, files=interference.refused, failure=failure)
    elif interference.stopped and (fails_anyway or _ABOUT_THE_NETWORK.search(text)):
        obstacle = Remark(Obstacle.NEEDS_NETWORK, stopped=interference.stopped, failure=failure)
    else:
        return None
    return Diagnosis(Decision("inconclusive", obstacle=obstacle))
