"""A script's check, from the request to the result."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..core.recording import Conditions, Event, Recording
from ..core.results import TROUBLESHOOTING, Note, Remark
from ..diagnose import faults
from ..judge.decide import Evidence
from ..judge.warnings import find_warnings, names_in_doubt
from ..launch.client import Launcher
from ..launch.machine import Machine, versions
from ..report import cause
from ..report.progress import progress
from ..report.result import Result, new_result, save_with_page, with_notes, with_verdict
from ..report.warnings import warning
from ..sandbox.protection import Options, library_for, open_sandbox
from .inquiry import investigate
from .journal import Journal
from .narrowing import Diagnosis, diagnose
from .request import STEPS, TIMEOUT, WORLD_SIZE, ScriptRequest
from .runs import Runs
from .second_opinions import second_opinions


def check_script(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    world_size: int = WORLD_SIZE,
    steps: int = STEPS,
    timeout: float = TIMEOUT,
    module: bool = False,
    command: bool = False,
    device: str | None = None,
    out: str | os.PathLike[str] | None = None,
    allow_writes: bool = False,
    allow_network: bool = False,
) -> Result:
    """Run an unmodified training script as torchrun would, without compile and as written.

    With `module`, `script` is a module, as for `torchrun -m`. With `command`, it is a program
    that starts its own ranks. `device="cpu"` runs a script that was written for CUDA on CPUs.

    It is stopped after `steps` steps of each optimizer, or after `timeout` seconds a run. `out` is
    a folder for the JSON, an HTML report, the logs and the new files of the compiled run.

    The job changes none of your files, and uploads nothing. `allow_network` lets it send, and
    `allow_writes` runs it even where its writes cannot be contained.

    A request that cannot be run raises UsageError. Anything else is in the result's `verdict` and
    `warnings`.
    """
    how: dict[str, Any] = {"module": module, "command": command, "device": device, "out": out}
    how |= {"world_size": world_size, "steps": steps, "timeout": timeout}
    how |= {"allow_writes": allow_writes, "allow_network": allow_network}
    return run_request(ScriptRequest.of(script, args, **how))


def run_request(
    request: ScriptRequest, *, new_interpreters: bool = True, narrow: bool = True
) -> Result:
    machine = Machine.detect()
    with open_runs(request, machine, new_interpreters) as runs:
        result = judge_runs(runs, machine, narrow=narrow)
        result = replace(result, files=runs.files(keep=True), network=runs.sandbox.network())
    if request.out:  # The journal has written the logs.
        save_with_page(replace(result, logs={}), request.out, runs.journal.stem)
    return result


@contextmanager
def open_runs(
    request: ScriptRequest, machine: Machine, new_interpreters: bool, *, survey: bool = False
) -> Iterator[Runs]:
    machine.require_carry(1 if request.form == "command" else request.settings.world_size)
    use_gpus = new_interpreters and not request.rehearse  # The script picks its own device.
    is_command = request.form == "command"
    options = Options(request.path, is_command, request.allow_writes, request.allow_network)
    library = library_for(options)
    journal = Journal(request.name, "advise" if survey else "check", request.out)
    with (
        Launcher(
            use_gpus=use_gpus,
            new_interpreters=new_interpreters,
            preload=[__name__],
            library=library,
        ) as launcher,
        open_sandbox(options, library, launcher.scratch) as sandbox,
        progress(request.name) as on_status,
    ):
        yield Runs(request, launcher, sandbox, journal, machine.cores, on_status, survey)


def judge_runs(runs: Runs, machine: Machine, *, narrow: bool) -> Result:
    started, request, settings = time.monotonic(), runs.asked, runs.asked.settings
    found = second_opinions(runs, investigate(runs))
    evidence = found.evidence
    diagnosis = diagnose(runs, found, further_runs=narrow, has_gpus=bool(machine.gpus))
    warnings = find_warnings(diagnosis.decision, evidence, _with_plain_names(runs, evidence))
    described = _described(request, evidence, machine)
    result = with_verdict(described, diagnosis.decision, evidence, settings.timeout)
    how = [Note.REHEARSAL] * request.rehearse + [Note.OWN_RANKS] * (runs.request != request)
    result = with_notes(
        result, [*map(Remark, how), *found.notes, *_notes(evidence, settings.steps)]
    )
    result = replace(
        _with_diagnosis(result, diagnosis, evidence),
        warnings=list(map(warning, warnings)),
        command=runs.request.launch_line,
        seconds=round(time.monotonic() - started, 1),
        logs=runs.logs,
    )
    result.failures = result.failures or runs.last_output
    return result


def _with_plain_names(runs: Runs, evidence: Evidence) -> Recording | None:
    if not (evidence.control and names_in_doubt(evidence.control)):
        return None
    return runs.following("with plain names", audit=True, plain_names=True)


def _with_diagnosis(result: Result, diagnosis: Diagnosis, evidence: Evidence) -> Result:
    fault, failures, more = diagnosis.fault, diagnosis.decision.failures, []
    if said := faults.out_of_step(failures):
        more.append(cause.out_of_step(said))
    if said or result.verdict == "timeout":
        run = evidence.subject if evidence.subject.failures else evidence.control
        more.append(cause.whereabouts(failures, run.ranks if run else []))
    if diagnosis.cause:
        more.append(cause.location(diagnosis.cause))
    return replace(
        result,
        reason=" ".join(filter(None, [result.reason, *more])),
        cause=diagnosis.cause,
        fix=cause.fix(diagnosis.cause, fault.fix if fault else None),
        troubleshooting=f"{TROUBLESHOOTING}#{fault.entry}" if fault else None,
    )


def _described(request: ScriptRequest, evidence: Evidence, machine: Machine) -> Result:
    """A result with the settings that the script turned out to use."""
    settings, subject = request.settings, evidence.subject
    # A compiled run that failed early says less of the script than the run before it.
    run = subject if subject.steps or not evidence.control else evidence.control
    facts, last = run.ranks[0], run.steps[-1][0].conditions if run.steps else Conditions()
    return new_result(
        settings,
        name=request.name,
        world_size=len(run.ranks),
        recipe="check",
        recommended=True,
        verdict="inconclusive",
        reason="",
        backend=", ".join(subject.backends) or "unknown",
        optimize_ddp=True if facts.optimize_ddp is None else facts.optimize_ddp,
        device=last.device,
        dist_backend=facts.dist_backend,
        model=request.name,
        precision=(last.low_precision or "fp32") if last.backends else "unknown",
        steps=max(evidence.steps, default=0) or len(run.steps),
        batch_size=0,
        hardware=machine.describe(replace(settings, device=last.device), last.gpu),
        versions=versions(),
        arguments=request.argv[1:],
    )


def _notes(evidence: Evidence, asked: int) -> Iterator[Remark]:
    if not (any(evidence.steps) and evidence.control):
        return
    subject = evidence.subject
    if (taken := len(evidence.control.steps)) < asked:
        yield Remark(Note.ENDED_EARLY, steps=taken)
    if (watched := len(subject.ranks[0].losses)) > len(subject.steps):
        yield Remark(Note.WATCHED_LONGER, steps=watched)
    limits = [limit for compilation in subject.compilations for limit in compilation.limits]
    if limits and not any(facts.gave_up for facts in subject.ranks):
        yield Remark(Note.LIMIT_ELSEWHERE, found=limits[0])
    if Event.SKETCHED in subject.events:
        yield Remark(Note.SKETCHED)
    if Event.FALLBACK_RANDOM in subject.events:
        yield Remark(Note.FALLBACK_RANDOM)
    yield Remark(Note.NO_REFERENCE)
