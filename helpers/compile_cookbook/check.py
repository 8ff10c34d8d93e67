"""One check from start to end: survey, subject, control, audit, verdict."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from . import runs
from .errors import Unsupported, UsageError
from .frameworks import Framework
from .job import Job
from .judge.audit import Audit
from .judge.verdict import Evidence, RunEvidence, decide, tell, worst_by_step
from .launch.client import Launcher
from .launch.hosted import Launch
from .launch.protocol import Outcome
from .machine import Machine, versions
from .observe.store import Run
from .plan import Loop, Plan
from .report.notes import notes
from .result import LAUNCHER_RANK, Comparison, RankFacts, Result, Verdict
from .settings import Settings
from .workloads import Workload


@dataclass(frozen=True)
class Check:
    name: str
    recipe: str
    recommended: bool
    train: Callable[[Job], object] | Path
    settings: Settings
    workload: Workload
    loop: Loop
    start: Callable[[Launch], object] | None = None
    framework: Framework = field(default_factory=Framework)

    def result(self, verdict: Verdict, reason: str, hardware: str) -> Result:
        """A result that says what was asked for, and nothing yet of what was seen."""
        settings = self.settings
        return Result(
            name=self.name,
            recipe=self.recipe,
            recommended=self.recommended,
            verdict=verdict,
            reason=reason,
            world_size=settings.world_size,
            tp_size=settings.tp_size,
            backend=settings.backend,
            optimize_ddp=settings.optimize_ddp,
            device="xla" if self.framework.xla else settings.device,
            dist_backend=settings.dist_backend,
            mode=settings.mode,
            model=settings.model if isinstance(settings.model, str) else self.workload.name,
            precision=settings.precision,
            steps=settings.steps,
            batch_size=settings.batch_size or self.workload.batch_size,
            seed=settings.seed,
            hardware=hardware,
            versions=versions(self.framework.packages),
        )

    def plan(self, scratch: Path) -> Plan:
        script = self.train if isinstance(self.train, Path) else None
        plan = Plan(self.settings, self.workload, scratch, self.loop, script)
        if not self.framework.xla:
            return plan
        devices = self.settings.world_size  # Under SPMD, one process takes the global batch.
        settings = replace(self.settings, world_size=1, batch_size=devices * plan.batch_size)
        return replace(plan, settings=settings, xla_devices=devices)


@dataclass(frozen=True)
class _Runs:
    check: Check
    launcher: Launcher
    threads: int
    on_status: Callable[[str], None]

    def _options(self, label: str) -> dict[str, Any]:
        return {
            "timeout": self.check.settings.timeout,
            "threads": self.threads,
            "on_status": lambda status: self.on_status(f"{label}: {status}"),
        }

    def alone(self, label: str, function: Callable[[], object]) -> Outcome:
        return self.launcher.run(function, 1, **self._options(label))

    def _on_ranks(self, label: str, function: Callable[[Path], object], ranks: int) -> Outcome:
        options, launcher = self._options(label), self.launcher
        if self.check.start is None:
            return launcher.run(partial(function, launcher.scratch), ranks, **options)
        settings = self.check.settings
        batch_size = settings.batch_size or self.check.workload.batch_size
        settings = replace(settings, world_size=ranks, batch_size=batch_size)
        return launcher.run_hosted(self.check.start, function, settings, **options)

    def train(self, label: str, plan: Plan, *, control: bool) -> Outcome:
        """Each stage on new ranks. Logs add up, and the rest is the last stage's."""
        train = self.check.train
        if isinstance(train, Path):
            script = partial(runs.script_on_rank, train, plan, control)
            return self._on_ranks(label, script, plan.settings.world_size)
        logs = [""] * max(stage.world_size for stage in plan.stages)
        for stage in plan.stages:
            function = partial(runs.train_on_rank, train, plan, stage, control)
            outcome = self._on_ranks(label, function, stage.world_size)
            for rank, log in enumerate(outcome.logs):
                logs[rank] += log
            if outcome.failures:
                break
        return replace(outcome, logs=logs)


def run_check(check: Check, machine: Machine, on_status: Callable[[str], None]) -> Result:
    """`check.settings` must have been placed on `machine`."""
    started, settings = time.monotonic(), check.settings
    with Launcher(
        use_gpus=settings.device == "cuda",
        preload=check.framework.preload,
        remote=bool(settings.ray_address),
    ) as launcher:
        plan = check.plan(launcher.scratch)
        most_ranks = max(stage.world_size for stage in plan.stages)
        run = _Runs(check, launcher, max(1, machine.cores // most_ranks), on_status)
        survey = _require_survey(run.alone("trying the workload", partial(runs.survey, plan)))
        machine.require_room(replace(settings, world_size=most_ranks), survey.model_bytes)
        plan = replace(plan, random=survey.random, sizes=survey.sizes)

        subject = run.train("the recipe", plan, control=False)
        for failure in subject.failures:
            kind, _, why = failure.summary.partition(": ")
            if failure.rank == LAUNCHER_RANK and kind == Unsupported.__name__:
                return check.result("unsupported", why, machine.describe(settings, survey.gpu))
        control, audited = Outcome(), Outcome()
        if not subject.timed_out:
            control = run.train("without compile", plan, control=True)
        if not subject.failures:
            audited = run.alone("the reference", partial(runs.audit, plan))
        audit: Audit = audited.values[0] if audited.values else Audit()
        evidence = Evidence(
            [sum(len(s.steps) for s in plan.stages if r < s.world_size) for r in range(most_ranks)],
            settings.timeout,
            _evidence(plan, "subject", subject, audit.subject),
            _evidence(plan, "control", control, audit.control),
            plan.random,
            _obstacle(audited, audit),
        )
        first_step = Run(plan.scratch, "subject").step(0, 1)

    decision = decide(evidence)
    outcomes = {"subject": subject, "control": control, "reference": audited}
    return replace(
        check.result(decision.verdict, decision.reason, machine.describe(settings, survey.gpu)),
        compiled_graphs=[facts.graphs for facts in evidence.subject.ranks],
        culprit=decision.culprit,
        without_compile_too=decision.without_compile_too,
        worst=worst_by_step(audit.subject),
        control_worst=worst_by_step(audit.control),
        compared=len(audit.subject),
        ranks=evidence.subject.ranks,
        failures=subject.failures,
        float32_flags=first_step.float32_flags if first_step else {},
        notes=notes(plan, evidence.subject.ranks, audit.nudged_steps, subject.exposed),
        seconds=round(time.monotonic() - started, 1),
        returned=subject.values,
        logs={
            f"{name}-rank{rank}": log
            for name, outcome in outcomes.items()
            for rank, log in enumerate(outcome.logs)
        }
        | {f"{name}-launcher": o.launcher_log for name, o in outcomes.items() if o.launcher_log},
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
    run, ranks = Run(plan.scratch, name), dict[int, RankFacts]()
    for stage in plan.stages:
        for rank in range(stage.world_size):
            facts = run.facts(rank, stage.steps)
            ranks[rank] = _across_restart(ranks[rank], facts) if rank in ranks else facts
    return RunEvidence(list(ranks.values()), rows, outcome.failures, outcome.timed_out)


def _across_restart(before: RankFacts, after: RankFacts) -> RankFacts:
    """What the rank ended with, except that it must have compiled on both sides."""
    if not after.losses:
        return before
    return replace(
        after,
        compiled_share=min(before.compiled_share, after.compiled_share),
        uncompiled_steps=before.uncompiled_steps + after.uncompiled_steps,
        recompiles=before.recompiles + after.recompiles,
        losses=before.losses + after.losses,
    )


def _obstacle(audited: Outcome, audit: Audit) -> str | None:
    if audited.failures:
        what = "ran past the timeout" if audited.timed_out else tell(audited.failures[0])
        return f"The one-process reference, which runs in float64, {what}."
    if audit.subject and not audit.has_signal:
        return "Every gradient of the reference is zero, so there is nothing to compare."
    return None
