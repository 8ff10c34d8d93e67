"""One check from start to end: which runs its verdict needs, and its result."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..core.errors import Unsupported, UsageError
from ..core.recording import Recording
from ..core.results import LAUNCHER_RANK, Obstacle, Remark
from ..core.store import Store
from ..judge.checkpoint import checkpoint_fault, is_sharded
from ..judge.decide import Evidence, decide, first_finding
from ..judge.runs import replaced_numpy
from ..launch.client import Launcher
from ..launch.machine import Machine
from ..report import wording
from ..report.result import Result, with_notes, with_verdict
from ..workloads.plan import Plan
from .audit import Audit, audit
from .check import Check
from .notes import notes
from .runs import CONTROL, SUBJECT, Runs
from .survey import Survey, survey

_surveys: dict[object, Survey] = {}


def run_check(check: Check, machine: Machine, on_status: Callable[[str], None]) -> Result:
    """`check.settings` must have been placed on `machine`."""
    started, settings = time.monotonic(), check.settings
    with Launcher(
        use_gpus=settings.device == "cuda",
        preload=(*check.framework.preload, __name__),
        remote=bool(settings.ray_address),
    ) as launcher:
        plan = check.plan(launcher.scratch)
        most_ranks = max(stage.world_size for stage in plan.stages)
        runs = Runs(check, launcher, max(1, machine.cores // most_ranks), on_status)
        surveyed = _survey(runs, plan)
        machine.require_room(replace(settings, world_size=most_ranks), surveyed.model_bytes)
        where = machine.reference_device(settings, surveyed.model_size, surveyed.moments)
        plan = replace(
            plan,
            random=surveyed.random,
            stateful=surveyed.stateful,
            model_size=surveyed.model_size,
            reference_on_host=where != settings.device,
        )
        hardware = machine.describe(settings, surveyed.gpu)

        subject = runs.record(plan, SUBJECT)
        for failure in subject.failures:
            if failure.rank == LAUNCHER_RANK and failure.exception == Unsupported.__name__:
                return check.result("unsupported", failure.summary.partition(": ")[2], hardware)
        evidence, audited = _gather(runs, plan, subject, surveyed)
        plan = replace(plan, random=not evidence.has_reference)  # For the notes.
        _judge_checkpoints(plan, subject)

    outcome = runs.outcomes[SUBJECT.name]
    result = with_verdict(
        check.result("inconclusive", "", hardware), decide(evidence), evidence, settings.timeout
    )
    result = with_notes(result, notes(plan, subject, audited.nudged_steps, outcome.exposed))
    return replace(
        result,
        seconds=round(time.monotonic() - started, 1),
        returned=outcome.values,
        logs=runs.logs,
    )


def _survey(runs: Runs, plan: Plan) -> Survey:
    """A built-in workload is tried once. The code of any other may change between checks."""
    settings = plan.settings
    built_in = isinstance(settings.model, str) and ":" not in settings.model and not plan.loop.adapt
    sizes = plan.batch_size, settings.sequence_length, settings.depth, settings.experts
    key = settings.model, settings.device, settings.precision, settings.seed, sizes
    if built_in and key in _surveys:
        return _surveys[key]
    outcome = runs.in_one_process("trying the workload", partial(survey, plan))
    if outcome.failures:
        raise UsageError(
            f"The workload does not run even in one process, with no wrapper and no compile: "
            f"it {wording.what_happened(outcome.failures[0])}.\n\n{outcome.failures[0].story}"
        )
    return _surveys.setdefault(key, outcome.values[0]) if built_in else outcome.values[0]


def _gather(runs: Runs, plan: Plan, subject: Recording, surveyed: Survey) -> tuple[Evidence, Audit]:
    """The control is run where the reference is not enough, or to say whose fault a failure is."""
    if subject.failures:
        control = None if subject.timed_out else runs.record(plan, CONTROL)
        return Evidence(subject, control, has_reference=not plan.random), Audit()
    has_buffers = surveyed.has_buffers or any(s.buffers for ranks in subject.steps for s in ranks)
    if not (plan.random or has_buffers):
        evidence, audited = _compare(runs, plan, subject, None)
        if not first_finding(evidence.comparisons):
            return evidence, audited
    evidence, audited = _compare(runs, plan, subject, control := runs.record(plan, CONTROL))
    culprit = first_finding(evidence.comparisons)
    if (surveyed.draws or plan.stateful) and culprit and culprit.kind == "loss":
        # One process cannot repeat what each rank drew, so the control stands in for it.
        return _compare(runs, replace(plan, random=True), subject, control)
    return evidence, audited


def _compare(
    runs: Runs, plan: Plan, subject: Recording, control: Recording | None
) -> tuple[Evidence, Audit]:
    task = partial(audit, plan, subject.steps, control.steps if control else [])
    outcome = runs.outcomes["reference"] = runs.in_one_process("the reference", task)
    audited = outcome.values[0] if outcome.values else Audit()
    evidence = evidence_from(plan, subject, control, audited)
    if outcome.failures:
        evidence = replace(
            evidence, obstacle=Remark(Obstacle.REFERENCE_FAILED, failure=outcome.failures[0])
        )
    return evidence, audited


def evidence_from(
    plan: Plan, subject: Recording, control: Recording | None, audited: Audit
) -> Evidence:
    ranks = range(len(subject.ranks))
    steps = [sum(len(s.steps) for s in plan.stages if rank < s.world_size) for rank in ranks]
    evidence = Evidence(
        subject, control, audited.subject, audited.control, steps, None, not plan.random
    )
    culprit = first_finding(audited.subject)
    if plan.random and control and culprit and culprit.kind == "loss":
        index = culprit.step - 1
        if replaced_numpy(subject.steps[index], control.steps[index]):
            rows = [row for row in audited.subject if row.kind == "replica"]
            return replace(
                evidence, comparisons=rows, obstacle=Remark(Obstacle.OTHER_RANDOM_NUMBERS)
            )
    for number, found in enumerate(subject.steps, start=1):
        groups = plan.topology(number).data_groups
        if any(all(found[rank].loss is None for rank in group) for group in groups):
            return replace(evidence, obstacle=Remark(Obstacle.NO_LOSS))
    if audited.subject and not audited.has_signal:
        return replace(evidence, obstacle=Remark(Obstacle.NO_GRADIENTS))
    return evidence


def _judge_checkpoints(plan: Plan, subject: Recording) -> None:
    store, steps = Store(plan.scratch, SUBJECT.name), range(1, plan.settings.steps + 1)
    checkpoints = [store.get("checkpoint", rank, steps) for rank in range(len(subject.ranks))]
    for rank, facts in enumerate(subject.ranks):
        if checkpoint := checkpoints[rank]:
            fault = checkpoint_fault(checkpoints, subject, rank)
            good = wording.SHARDS_FIT if is_sharded(checkpoint) else wording.CHECKPOINT_LOADS
            facts.checkpoint = wording.sentence(fault) if fault else good
            facts.checkpoint_loads = fault is None
