"""A script's check, from the request to the result."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..core.recording import Conditions
from ..core.results import Note, Remark
from ..diagnose import faults
from ..judge.decide import Evidence, decide
from ..launch.client import Launcher
from ..launch.machine import Machine, versions
from ..report.progress import progress
from ..report.result import Result, new_result, with_notes, with_verdict
from .inquiry import investigate
from .request import STEPS, TIMEOUT, WORLD_SIZE, ScriptRequest
from .runs import Runs


def check_script(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    world_size: int = WORLD_SIZE,
    steps: int = STEPS,
    timeout: float = TIMEOUT,
) -> Result:
    """Run an unmodified training script as torchrun would, without compile and as written.

    It is stopped after `steps` steps of each optimizer, or after `timeout` seconds a run. It runs
    more than once, so whatever it writes is written more than once. A request that cannot be run
    raises UsageError, and anything else is in the result's `verdict`.
    """
    request = ScriptRequest.of(script, args, world_size=world_size, steps=steps, timeout=timeout)
    return run_request(request)


def run_request(request: ScriptRequest, *, new_interpreters: bool = True) -> Result:
    started, machine, settings = time.monotonic(), Machine.detect(), request.settings
    machine.require_carry(settings.world_size)
    with (
        # The script picks its own device.
        Launcher(use_gpus=new_interpreters, preload=[__name__]) as launcher,
        progress(request.path.name) as on_status,
    ):
        runs = Runs(request, launcher, machine.cores, on_status)
        found = investigate(runs)
        evidence, decision = found.evidence, decide(found.evidence)
        fault = faults.recognise(decision, evidence, same_forward=found.same_forward)
    result = with_verdict(
        _described(request, evidence, machine), decision, evidence, settings.timeout
    )
    result = with_notes(result, [*found.notes, *_notes(evidence, settings.steps)])
    if fault:
        result.fix, result.troubleshooting = fault.fix, f"{faults.PAGE}#{fault.entry}"
    return replace(result, seconds=round(time.monotonic() - started, 1), logs=runs.logs)


def _described(request: ScriptRequest, evidence: Evidence, machine: Machine) -> Result:
    """A result with the settings that the script turned out to use."""
    settings, subject = request.settings, evidence.subject
    # A compiled run that failed early says less of the script than the run before it.
    run = subject if subject.steps or not evidence.control else evidence.control
    facts, last = run.ranks[0], run.steps[-1][0].conditions if run.steps else Conditions()
    return new_result(
        settings,
        name=request.path.name,
        recipe="check",
        recommended=True,
        verdict="inconclusive",
        reason="",
        backend=", ".join(subject.backends) or "unknown",
        optimize_ddp=True if facts.optimize_ddp is None else facts.optimize_ddp,
        device=last.device,
        dist_backend=facts.dist_backend,
        model=request.path.name,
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
    first, *others = evidence.subject.ranks
    if (taken := len(evidence.control.steps)) < asked:
        yield Remark(Note.ENDED_EARLY, steps=taken)
    replicated = first.uses_ddp and any(row.kind == "replica" for row in evidence.comparisons)
    if replicated and any(first.losses) and all(f.losses == first.losses for f in others):
        yield Remark(Note.SAME_LOSS)
    if any(step.conditions.drew_random for ranks in evidence.subject.steps for step in ranks):
        yield Remark(Note.FALLBACK_RANDOM)
    yield Remark(Note.NO_REFERENCE)
