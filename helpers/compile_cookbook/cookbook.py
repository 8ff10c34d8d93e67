"""What a notebook talks to."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch

from . import workloads
from .check import Check, run_check
from .errors import CheckFailed, UsageError
from .job import Job
from .machine import Machine, versions
from .mesh import require_fit
from .notebook import read_parameters, show
from .plan import Loop
from .report.progress import progress
from .result import Result
from .settings import Settings


class Cookbook:
    """The settings of one page, and the checks that run under them.

    `parameters` are the notebook parameters: `world_size`, `backend` and so on. A bad one raises
    UsageError here, before anything runs.
    """

    def __init__(self, recipe: str = "custom", /, **parameters: object) -> None:
        self.recipe = recipe
        self.settings = Settings().updated(parameters)
        require_fit(self.settings, workloads.resolve(self.settings.model).heads)
        Machine.detect().place(self.settings)

    @classmethod
    def from_notebook(cls, recipe: str, namespace: Mapping[str, Any], **fixed: object) -> Self:
        """Take the parameters from a notebook's `globals()`, and those that the page fixes."""
        return cls(recipe, **read_parameters(namespace) | fixed)

    def __repr__(self) -> str:
        machine = Machine.detect()
        placed = machine.place(self.settings)
        why = ""
        if self.settings.device == "auto":
            why = f" (device=auto found {machine.gpus} GPUs for {placed.world_size} ranks)"
        return (
            f"world size {placed.world_size} on {placed.device} over {placed.dist_backend}{why}\n"
            f"{machine.describe(placed)}\n"
            f"{', '.join(f'{name} {version}' for name, version in versions().items())}"
        )

    def check(
        self,
        name: str,
        train: Callable[[Job], object],
        *,
        recommended: bool = True,
        accumulate: int = 1,
        clip_norm: float | None = None,
        param_dtype: torch.dtype | None = None,
        restart_after: int | None = None,
        restart_world_size: int | None = None,
        **overrides: object,
    ) -> Result:
        """Run `train(job)` on fresh ranks and judge it. In a notebook, also show the report.

        A recommended recipe runs on `backend` and raises CheckFailed unless it passes. A variant
        or a trap runs on `variant_backend` and only reports. `accumulate` (micro-batches a step),
        `clip_norm` and `param_dtype` tell the reference what the loop does. With `restart_after`,
        `train` is called again in new processes for the steps after that one. `overrides` replace
        parameters for this check alone.
        """
        if not callable(train):
            raise UsageError(f"train must be a function of one job, not {type(train).__name__}.")
        settings = self.settings.updated(overrides)
        if not recommended and "backend" not in overrides:
            settings = settings.updated({"backend": settings.variant_backend})
        loop = Loop(accumulate, clip_norm, param_dtype, restart_after, restart_world_size)
        workload = workloads.resolve(settings.model)
        result = self._run(Check(name, self.recipe, recommended, train, settings, workload, loop))
        result.notes += self._overridden(settings, overrides)
        show(result)
        if settings.results_dir:
            result.save(settings.results_dir)
        if recommended and result.verdict != "pass":
            raise CheckFailed(repr(result))
        return result

    def _run(self, check: Check) -> Result:
        machine, settings = Machine.detect(), check.settings
        sizes = [stage.world_size for stage in check.loop.stages(settings)]
        for size in sizes:
            require_fit(replace(settings, world_size=size), check.workload.heads)
        try:
            placed = machine.place(replace(settings, world_size=max(sizes)))
        except UsageError as error:
            if max(sizes) <= self.settings.world_size:
                raise
            # The reader's own world size fits. It is this check that wants more ranks.
            machine.place(replace(settings, world_size=self.settings.world_size))
            reason = f"This check needs {max(sizes)} ranks: {error}"
            return check.result("unsupported", reason, machine.describe(settings))
        check = replace(check, settings=replace(placed, world_size=settings.world_size))
        with progress(check.name) as on_status:
            return run_check(check, machine, on_status)

    def _overridden(self, used: Settings, overrides: Mapping[str, object]) -> list[str]:
        """A note for each parameter that the reader changed and this check does not follow."""
        default, notes = Settings(), []
        for name in dict.fromkeys([*overrides, "backend"]):
            asked = getattr(self.settings, name)
            if asked not in (getattr(default, name), getattr(used, name)):
                shown = asked.name if isinstance(asked, workloads.Workload) else asked
                notes.append(f"This check sets its own {name}, so {name}={shown} has no effect.")
        return notes
