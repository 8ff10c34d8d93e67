"""Launching a check's runs, and reading back what their ranks recorded."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..core.recording import Recording, RunSpec
from ..core.store import Store
from ..launch.client import Launcher
from ..launch.protocol import Outcome
from ..workloads.plan import Plan
from . import ranks
from .check import Check

SUBJECT = RunSpec("subject", compiled=True)
CONTROL = RunSpec("control", follow=SUBJECT.name)


class Runs:
    def __init__(
        self, check: Check, launcher: Launcher, threads: int, on_status: Callable[[str], None]
    ) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self._check, self._launcher = check, launcher
        self._threads, self._on_status = threads, on_status

    def _options(self, label: str) -> dict[str, Any]:
        return {
            "timeout": self._check.settings.timeout,
            "threads": self._threads,
            "on_status": lambda status: self._on_status(f"{label}: {status}"),
        }

    def in_one_process(self, label: str, function: Callable[[], object]) -> Outcome:
        return self._launcher.run(function, 1, **self._options(label))

    def _on_ranks(self, label: str, function: Callable[[Path], object], size: int) -> Outcome:
        check, launcher, options = self._check, self._launcher, self._options(label)
        if check.start is None:
            return launcher.run(partial(function, launcher.scratch), size, **options)
        batch_size = check.settings.batch_size or check.workload.batch_size
        settings = replace(check.settings, world_size=size, batch_size=batch_size)
        return launcher.run_hosted(check.start, function, settings, **options)

    def _each_stage(self, label: str, plan: Plan, spec: RunSpec) -> Outcome:
        """Each stage on new ranks. Logs add up, and the rest is the last stage's."""
        train = self._check.train
        if isinstance(train, Path):
            script = partial(ranks.script_on_rank, train, plan, spec)
            return self._on_ranks(label, script, plan.settings.world_size)
        logs = [""] * max(stage.world_size for stage in plan.stages)
        for stage in plan.stages:
            function = partial(ranks.train_on_rank, train, plan, stage, spec)
            outcome = self._on_ranks(label, function, stage.world_size)
            for rank, log in enumerate(outcome.logs):
                logs[rank] += log
            if outcome.failures:
                break
        return replace(outcome, logs=logs)

    def record(self, plan: Plan, spec: RunSpec) -> Recording:
        label = "the recipe" if spec.compiled else "without compile"
        outcome = self.outcomes[spec.name] = self._each_stage(label, plan, spec)
        launches = [(stage.steps, stage.world_size) for stage in plan.stages]
        return Store(plan.scratch, spec.name).read(launches, outcome.failures, outcome.timed_out)

    @property
    def logs(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, outcome in self.outcomes.items():
            found |= {f"{name}-rank{rank}": log for rank, log in enumerate(outcome.logs)}
            found |= {f"{name}-launcher": outcome.launcher_log} if outcome.launcher_log else {}
        return found
