"""What a notebook talks to."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from . import workloads
from .check import run_check
from .errors import CheckFailed, UsageError
from .job import Job
from .machine import Machine, versions
from .notebook import read_parameters, show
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
        Machine.detect().place(self.settings)
        workloads.resolve(self.settings.model)

    @classmethod
    def from_notebook(cls, recipe: str, namespace: Mapping[str, Any]) -> Self:
        """Take the parameters from a notebook's `globals()`."""
        return cls(recipe, **read_parameters(namespace))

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
        **overrides: object,
    ) -> Result:
        """Run `train(job)` on fresh ranks and judge it. In a notebook, also show the report.

        A recommended recipe runs on `backend` and raises CheckFailed unless it passes. A variant
        or a trap runs on `variant_backend` and only reports. `accumulate` (micro-batches a step)
        and `clip_norm` tell the reference what the loop does. `overrides` replace parameters for
        this check alone.
        """
        if not callable(train):
            raise UsageError(f"train must be a function of one job, not {type(train).__name__}.")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise UsageError(f"accumulate must be a whole number, 1 or more, not {accumulate!r}.")
        if clip_norm is not None and not 0 < clip_norm < math.inf:
            raise UsageError(f"clip_norm must be above 0, or None, not {clip_norm!r}.")
        settings = self.settings.updated(overrides)
        if not recommended and "backend" not in overrides:
            settings = settings.updated({"backend": settings.variant_backend})
        with progress(name) as on_status:
            result = run_check(
                train,
                settings,
                name=name,
                recipe=self.recipe,
                recommended=recommended,
                accumulate=accumulate,
                clip_norm=clip_norm,
                on_status=on_status,
            )
        result.notes += self._overridden(settings, overrides)
        show(result)
        if settings.results_dir:
            result.save(settings.results_dir)
        if recommended and result.verdict != "pass":
            raise CheckFailed(repr(result))
        return result

    def _overridden(self, used: Settings, overrides: Mapping[str, object]) -> list[str]:
        """A note for each parameter that the reader changed and this check does not follow."""
        default = Settings()
        return [
            f"This check sets its own {name}, so {name}={asked} has no effect on it."
            for name in dict.fromkeys([*overrides, "backend"])
            if (asked := getattr(self.settings, name))
            not in (getattr(default, name), getattr(used, name))
        ]
