"""A script's check, from the request to the result."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from ..judge.verdict import worst_by_step
from ..launch.client import Launcher
from ..machine import Machine, versions
from ..report.progress import progress
from ..result import Result
from . import faults
from .inquiry import Findings, inquire
from .record import backends_of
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
        Launcher(use_gpus=new_interpreters) as launcher,  # The script picks its own device.
        progress(request.path.name) as on_status,
    ):
        runs = Runs(request, launcher, machine.cores, on_status)
        found = inquire(runs, settings)
        result = _result(request, found, machine)
        if fault := faults.recognise(result, found):
            result.fix, result.troubleshooting = fault.fix, f"{faults.PAGE}#{fault.entry}"
    return replace(result, seconds=round(time.monotonic() - started, 1), logs=runs.logs)


def _result(request: ScriptRequest, found: Findings, machine: Machine) -> Result:
    settings, subject = request.settings, found.subject
    decision, rows = found.decision(settings.timeout), found.rows + found.replicas
    # A compiled run that failed early says less of the script than the run before it.
    told = subject if subject.steps else found.control
    last = told.steps[-1][0] if told.steps else None
    facts, device = told.ranks[0], last.device if last else "unknown"
    failures = subject.outcome.failures or found.control.outcome.failures
    return Result(
        name=request.path.name,
        recipe="check",
        recommended=True,
        verdict=decision.verdict,
        reason=decision.reason,
        world_size=settings.world_size,
        backend=", ".join(backends_of(subject.run) if subject.run else []) or "unknown",
        optimize_ddp=True if facts.optimize_ddp is None else facts.optimize_ddp,
        device=device,
        dist_backend=facts.dist_backend,
        mode="default",
        model=request.path.name,
        precision=(last.low_precision or "fp32") if last and last.backends else "unknown",
        steps=found.steps or len(told.steps),
        batch_size=0,
        seed=settings.seed,
        hardware=machine.describe(replace(settings, device=device), last.gpu if last else None),
        versions=versions(),
        compiled_graphs=[facts.graphs for facts in subject.ranks] or [0] * settings.world_size,
        culprit=decision.culprit,
        without_compile_too=decision.without_compile_too,
        worst=worst_by_step(rows),
        control_worst=worst_by_step(found.control_replicas),
        compared=len(rows),
        ranks=subject.ranks,
        failures=failures,
        float32_flags=last.float32_flags if last else {},
        notes=[*found.notes, *_notes(found, settings.steps)],
        arguments=request.argv[1:],
    )


def _notes(found: Findings, asked: int) -> list[str]:
    if not found.steps:
        return []
    notes, ranks = [], found.subject.ranks
    if len(found.control.steps) < asked:
        notes.append(f"The script ended after {len(found.control.steps)} optimizer steps.")
    for rank, facts in enumerate(ranks):
        if facts.compiled_share and facts.uncompiled_steps:
            steps = ", ".join(map(str, facts.uncompiled_steps))
            notes.append(f"Rank {rank} ran step {steps} uncompiled.")
    replicated = found.replicas and "DistributedDataParallel" in ranks[0].nesting
    if replicated and all(facts.losses == ranks[0].losses for facts in ranks[1:]):
        notes.append("Every rank has the same loss, as if they all read the same batches.")
    if any(step.drew_random for steps in found.subject.steps for step in steps):
        notes.append("Inductor's fallback_random was on, so that both runs draw the same numbers.")
    notes.append(
        "Not checked: there is no one-process reference, so a fault that both runs share and that "
        "keeps the replicas equal passes, such as a sum in place of a mean. Each rank was seeded "
        "from outside, and the compiled run's optimizer was given the uncompiled run's gradients."
    )
    return notes
