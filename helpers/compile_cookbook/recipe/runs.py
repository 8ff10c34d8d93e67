"""Launching the runs of a recipe."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..check.runs import Runs
from ..core.recording import Recording
from ..core.spec import RunSpec
from ..core.store import Store
from ..launch.client import Launcher
from ..launch.protocol import Outcome
from ..workloads.plan import Plan
from . import ranks
from .request import RecipeRequest

# Pages read `result.logs["subject-rank0"]`, so the two main runs have these names.
_MAIN_RUNS = ("subject", "control")


class RecipeRuns(Runs):
    def __init__(
        self,
        request: RecipeRequest,
        plan: Plan,
        launcher: Launcher,
        threads: int,
        on_status: Callable[[str], None],
    ) -> None:
        super().__init__(launcher.scratch)
        self._request, self._plan, self._launcher = request, plan, launcher
        self.threads, self._on_status = threads, on_status
        self.was_exposed = False  # A framework's launcher ran with no network namespace around it.

    def in_one_process(self, label: str, function: Callable[[], Any]) -> Any:
        """Call `function` in a new process. Return its value, or a Failure if it fails."""
        outcome = self._launcher.run(function, 1, **self._options(label))
        return (outcome.failures or outcome.values)[0]

    def _name(self, spec: RunSpec) -> str:
        return _MAIN_RUNS[len(self)] if len(self) < len(_MAIN_RUNS) else super()._name(spec)

    def _launch(self, spec: RunSpec, store: Store, followed: Store | None) -> Recording:
        assert spec.world_size is not None
        plan = replace(
            self._plan, settings=replace(self._plan.settings, world_size=spec.world_size)
        )
        run = ranks.RecipeRun(plan, spec, store.name, followed.name if followed else None)
        outcome = self._each_stage(run)
        self.was_exposed |= outcome.exposed
        launches = [(stage.steps, stage.world_size) for stage in plan.stages]
        logs = {f"{store.name}-rank{rank}": log for rank, log in enumerate(outcome.logs)}
        if outcome.launcher_log:
            logs[f"{store.name}-launcher"] = outcome.launcher_log
        recording = store.read(launches, outcome.failures, outcome.timed_out)
        return replace(recording, logs=logs, returned=outcome.values)

    def _each_stage(self, run: ranks.RecipeRun) -> Outcome:
        """Run each stage on new ranks. Return the last outcome, with the logs of all stages."""
        train, label = self._request.train, run.spec.label
        if isinstance(train, Path):
            script = partial(ranks.script_on_rank, train, run)
            return self._on_ranks(label, script, run.plan.settings.world_size)
        logs = [""] * max(stage.world_size for stage in run.plan.stages)
        for stage in run.plan.stages:
            function = partial(ranks.train_on_rank, train, run, stage)
            outcome = self._on_ranks(label, function, stage.world_size)
            for rank, log in enumerate(outcome.logs):
                logs[rank] += log
            if outcome.failures:
                break
        return replace(outcome, logs=logs)

    def _on_ranks(self, label: str, function: Callable[[Path], object], size: int) -> Outcome:
        request, launcher, options = self._request, self._launcher, self._options(label)
        if request.start is None:
            return launcher.run(partial(function, launcher.scratch), size, **options)
        batch_size = request.settings.batch_size or request.workload.batch_size
        settings = replace(request.settings, world_size=size, batch_size=batch_size)
        return launcher.run_hosted(request.start, function, settings, **options)

    def _options(self, label: str) -> dict[str, Any]:
        return {
            "timeout": self._request.settings.timeout,
            "threads": self.threads,
            "on_status": lambda status: self._on_status(f"{label}: {status}"),
        }
