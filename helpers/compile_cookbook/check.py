"""One check from start to end: survey, subject, control, audit, verdict."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from . import runs, workloads
from .errors import UsageError
from .job import Job
from .judge.audit import Audit
from .judge.verdict import Evidence, RunEvidence, decide, tell, worst_by_step
from .launch.client import Launcher
from .launch.protocol import Outcome
from .machine import Machine, versions
from .observe.store import Run
from .plan import Plan
from .result import Comparison, Result
from .settings import Settings


def run_check(
    train: Callable[[Job], object],
    settings: Settings,
    *,
    name: str,
    recipe: str,
    recommended: bool,
    accumulate: int,
    clip_norm: float | None,
    on_status: Callable[[str], None],
) -> Result:
    started, machine = time.monotonic(), Machine.detect()
    settings, workload = machine.place(settings), workloads.resolve(settings.model)
    ranks = settings.world_size
    with Launcher(use_gpus=settings.device == "cuda") as launcher:

        def launch(stage: str, function: Callable[[], object], processes: int) -> Outcome:
            return launcher.run(
                function,
                processes,
                timeout=settings.timeout,
                threads=max(1, machine.cores // ranks),
                on_status=lambda status: on_status(f"{stage}: {status}"),
            )

        plan = Plan(settings, workload, launcher.scratch, accumulate, clip_norm)
        survey = _require_survey(launch("trying the workload", partial(runs.survey, plan), 1))
        machine.require_room(settings, survey.model_bytes)
        plan = replace(plan, random=survey.random)

        on_rank = partial(runs.train_on_rank, train, plan)
        subject = launch("the recipe", partial(on_rank, control=False), ranks)
        control, audited = Outcome(), Outcome(values=[Audit()])
        if not subject.timed_out:
            control = launch("without compile", partial(on_rank, control=True), ranks)
        if not subject.failures:
            audited = launch("the reference", partial(runs.audit, plan), 1)
        audit: Audit = audited.values[0] if audited.values else Audit()
        evidence = Evidence(
            settings.steps,
            settings.timeout,
            _evidence(plan, "subject", subject, audit.subject),
            _evidence(plan, "control", control, audit.control),
            plan.random,
            _obstacle(audited, audit),
        )
        last_step = Run(plan.scratch, "subject").step(0, len(evidence.subject.ranks[0].losses))

    decision = decide(evidence)
    outcomes = {"subject": subject, "control": control, "reference": audited}
    return Result(
        name=name,
        recipe=recipe,
        recommended=recommended,
        verdict=decision.verdict,
        reason=decision.reason,
        world_size=ranks,
        backend=settings.backend,
        optimize_ddp=settings.optimize_ddp,
        device=settings.device,
        dist_backend=settings.dist_backend,
        mode=settings.mode,
        model=settings.model if isinstance(settings.model, str) else workload.name,
        precision=settings.precision,
        steps=settings.steps,
        batch_size=plan.batch_size,
        seed=settings.seed,
        hardware=machine.describe(settings, survey.gpu),
        versions=versions(),
        compiled_graphs=[facts.graphs for facts in evidence.subject.ranks],
        culprit=decision.culprit,
        without_compile_too=decision.without_compile_too,
        worst=worst_by_step(audit.subject),
        control_worst=worst_by_step(audit.control),
        compared=len(audit.subject),
        ranks=evidence.subject.ranks,
        failures=subject.failures,
        float32_flags=last_step.float32_flags if last_step else {},
        notes=_notes(plan, evidence, audit),
        seconds=round(time.monotonic() - started, 1),
        returned=subject.values,
        logs={
            f"{run}-rank{rank}": log
            for run, outcome in outcomes.items()
            for rank, log in enumerate(outcome.logs)
        },
    )


def _require_survey(outcome: Outcome) -> runs.Survey:
    if not outcome.failures:
        return outcome.values[0]
    failure = outcome.failures[0]
    what = "ran past the timeout" if outcome.timed_out else tell(failure)
    raise UsageError(
        f"The workload does not run even in one process, with no wrapper and no compile: "
        f"it {what}.\n\n{failure.story}"
    )


def _evidence(plan: Plan, name: str, outcome: Outcome, rows: list[Comparison]) -> RunEvidence:
    facts = [Run(plan.scratch, name).facts(rank) for rank in range(plan.settings.world_size)]
    return RunEvidence(facts, rows, outcome.failures, outcome.timed_out)


def _obstacle(audited: Outcome, audit: Audit) -> str | None:
    if audited.failures:
        what = "ran past the timeout" if audited.timed_out else tell(audited.failures[0])
        return f"The one-process reference, which runs in float64, {what}."
    if audit.subject and not audit.has_signal:
        return "Every gradient of the reference is zero, so there is nothing to compare."
    return None


def _notes(plan: Plan, evidence: Evidence, audit: Audit) -> list[str]:
    settings, notes = plan.settings, []
    if plan.random:
        notes.append(
            "The model draws random numbers, so losses and gradients were compared with the run "
            "without compile, not with one process: a fault that both runs share shows only if "
            "replicas differ. Inductor's fallback_random was turned on so that both draw alike, "
            "and the allowance comes from a calibration with dropout off."
        )
    if audit.nudged_steps:
        notes.append(
            f"At step {_listed(audit.nudged_steps)} the allowance is wider, because moving the "
            f"weights by a few roundings changes one process's result by as much."
        )
    for rank, facts in enumerate(evidence.subject.ranks):
        if facts.compiled_share and facts.uncompiled_steps:
            notes.append(f"Rank {rank} ran step {_listed(facts.uncompiled_steps)} uncompiled.")
    if settings.mode != "default" and settings.backend != "inductor":
        notes.append(f"mode={settings.mode} has no effect with backend={settings.backend}.")
    return notes


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
