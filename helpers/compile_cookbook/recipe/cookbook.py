"""`Cookbook`, the object through which a notebook runs its checks and timings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from .. import workloads
from ..core import frameworks, stacks
from ..core.errors import CheckFailed, UsageError, unknown
from ..core.formats.results import Note, Remark, ResultData
from ..core.settings import Settings
from ..launch import cuda
from ..launch.frameworks.hosted import Launch
from ..launch.machine import Machine, require_reachable, versions
from ..report.pictures import KINDS, Pictures
from ..report.progress import RESULTS_COPY, progress, show
from ..report.result import Result, Timing, with_notes
from ..report.summary import Summary
from ..workloads.plan import Loop
from .check import check_recipe
from .job import Job
from .only import apply_to_later_cells
from .parameters import read_parameters
from .request import RecipeRequest
from .timed import Checked, run_timing


class Cookbook:
    """The settings of one page, and the checks that run under them.

    `parameters` are the notebook parameters: `world_size`, `backend` and so on. A bad one raises
    UsageError here, before anything runs.
    """

    def __init__(self, recipe: str = "custom", /, **parameters: object) -> None:
        self.recipe = recipe
        self.settings = Settings().updated(parameters)
        self._framework = stacks.framework_of(recipe)
        self._checked: dict[str, Checked] = {}
        self._results: dict[str, Result] = {}
        workloads.for_settings(self.settings, self.placed.device)
        require_reachable(self.settings.ray_address)

    @classmethod
    def from_notebook(cls, recipe: str, namespace: Mapping[str, Any], **fixed: object) -> Self:
        """Take the parameters from a notebook's `globals()`, and those that the page fixes.

        If the page's framework is missing, this reports `unsupported` and raises CheckFailed.
        """
        book = cls(recipe, **read_parameters(namespace) | fixed)
        if book._framework.absence():
            book.settings = replace(book.settings, only=None)
            book.check("framework", lambda job: None)
        book._framework.import_quietly()
        apply_to_later_cells(book.settings.only, book)
        return book

    @property
    def placed(self) -> Settings:
        """The parameters, with each `auto` replaced by its value for this machine."""
        return Machine.detect().place(self.settings)

    def __repr__(self) -> str:
        machine, placed = Machine.detect(), self.placed
        why = ""
        if self.settings.device == "auto":
            why = f" (device=auto found {machine.gpus} GPUs for {placed.world_size} ranks)"
            if machine.cuda_problem:
                why = f" (CUDA does not start: {machine.cuda_problem}. {cuda.fix()})"
        where = f"on {placed.device} over {placed.dist_backend}{why}"
        if self._framework.xla:
            where = f"as XLA {os.environ.get('PJRT_DEVICE', 'CPU')} devices in one process"
        found = versions(self._framework.packages)
        return (
            f"world size {placed.world_size} {where}\n"
            f"{machine.describe(placed)}\n"
            f"{', '.join(f'{name} {version}' for name, version in found.items())}"
        )

    def check(
        self,
        name: str,
        train: Callable[[Job], object] | Path,
        *,
        label: str = "",
        recommended: bool = True,
        optional: bool = False,
        start: Callable[[Launch], object] | None = None,
        needs_gpu: str | None = None,
        emulate_cuda: bool = False,
        accumulate: int = 1,
        clip_norm: float | None = None,
        param_dtype: torch.dtype | None = None,
        restart_after: int | None = None,
        restart_world_size: int | None = None,
        stages_per_rank: int = 1,
        adapt: Callable[[nn.Module], nn.Module] | None = None,
        **overrides: object,
    ) -> Result:
        """Run `train(job)` on fresh ranks and judge it. In a notebook, also show the report.

        A recommended recipe runs on `backend` and raises CheckFailed unless it passes. A variant
        or a trap runs on `variant_backend` and only reports. `accumulate` (micro-batches a step),
        `clip_norm` and `param_dtype` tell the reference what the loop does. With `restart_after`,
        `train` is called again in new processes for the steps after that one. `overrides` replace
        parameters for this check alone. `label` says in words what the check does. An `optional`
        check counts as a variant on a machine that cannot run it.

        `stages_per_rank` is the number of pipeline stages on each rank. `adapt(model)` makes the
        same change to the model that `train` makes to `job.model()`, such as adding LoRA. The
        one-process reference calls it too, so it must seed any random numbers that it draws.

        `start(launch)` runs in a new process, and starts the ranks with a framework's launcher.
        `train` may then be the path of a script that it gives to torchrun. On a CPU, a check with
        `needs_gpu` is `unsupported`, for that reason. With `emulate_cuda`, CPU ranks are told that
        they have GPUs, for a framework that shards only on a GPU. The result then says so.
        """
        if isinstance(train, Path):
            if not (train.is_file() and start):
                raise UsageError(f"{train} must be a file, and `start` must give it to torchrun.")
            train = train.absolute()
        elif not callable(train):
            raise UsageError(f"train must be a function of one job, not {type(train).__name__}.")
        settings = self.settings.updated(overrides)
        if not recommended and "backend" not in overrides:
            settings = settings.updated({"backend": settings.variant_backend})
        if (
            settings.device == "auto"
            and settings.dist_backend != "nccl"
            and self.placed.device == "cpu"
        ):
            # This applies even if there are enough GPUs for this check's own ranks.
            settings = replace(settings, device="cpu")
        loop = Loop(
            accumulate,
            clip_norm,
            param_dtype,
            restart_after,
            restart_world_size,
            stages_per_rank,
            adapt,
        )
        workload = workloads.resolve(settings.model)
        if self._framework.xla:
            backend = "openxla" if overrides.get("backend") == "openxla" else "xla"
            device = "cpu" if settings.device == "auto" else settings.device
            settings = replace(settings, backend=backend, device=device)
        framework = self._framework
        if module := workloads.module_of(settings.model):
            framework = frameworks.with_model(framework, module)
        check = RecipeRequest(
            name, self.recipe, recommended, train, settings, workload, loop, start, framework, label
        )
        check = replace(check, may_emulate_cuda=emulate_cuda)
        if self._leaves_out(name):
            return check.result("unsupported", f"only={self.settings.only} leaves it out.", "")
        _, result = self._checked[name] = self._run(check, needs_gpu)
        if optional and result.verdict == "unsupported":
            result = replace(result, recommended=False)
        result = self._results[name] = with_notes(result, self._overridden(settings, overrides))
        # If this check is unsupported, and has more ranks or another model than the reader asked
        # for, the notebook carries on without it.
        larger = max(stage.world_size for stage in loop.stages(settings)) > self.settings.world_size
        skipped = (
            larger or settings.model != self.settings.model
        ) and result.verdict == "unsupported"
        return _announce(result, settings.results_dir, stop=not skipped)

    def report(
        self, name: str, result: Result, *, label: str = "", recommended: bool = True
    ) -> Result:
        """Show and store what `check_script` gave, as a check of this page."""
        result = replace(
            result, name=name, label=label, recipe=self.recipe, recommended=recommended
        )
        if self._leaves_out(name):
            return result
        if self.settings.model != Settings().model:
            result = with_notes(result, [Remark(Note.MODEL_UNUSED)])
        self._results[name] = result
        return _announce(result, self.settings.results_dir)

    def time(
        self, name: str, checks: Sequence[str], *, bound: str | None = None, cold: bool = True
    ) -> Timing:
        """Time checks that this cookbook has already run, in turns, against the first of them.

        A check whose numbers did not agree is left out. `bound` names the run with no
        communication: check it with `world_size=1`, and it is timed on as many ranks as the others.
        With `cold`, each check is also started once with an empty compile cache.
        """
        with progress(name) as on_status:
            timing = run_timing(name, self._checked, checks, bound, cold, self.settings, on_status)
        show(timing)
        for directory in _directories(self.settings.results_dir):
            timing.save(directory)
        return timing

    def picture(self, *checks: str, kind: str = "nesting") -> Pictures | None:
        """Draw what the named checks recorded, side by side.

        `kind` is "nesting", "buckets", "mesh" or "schedule".
        """
        if kind not in KINDS:
            raise unknown("kind of picture", kind, KINDS)
        for name in checks:
            if name not in self._results and self.settings.only is None:
                raise unknown("check", name, self._results)
        results: list[ResultData] = [self._results[n] for n in checks if n in self._results]
        return Pictures(results, kind) if results else None

    def summary(self) -> Summary:
        """Return a table of the checks so far, each with its result and its cost."""
        if (only := self.settings.only) is not None and only not in self._results:
            raise UsageError(f"only={only} names no check of this notebook, so none was run.")
        return Summary(list(self._results.values()))

    def _leaves_out(self, check: str) -> bool:
        return self.settings.only not in (None, check)

    def _run(self, check: RecipeRequest, needs_gpu: str | None) -> Checked:
        """Run the check. Return the request with its settings decided, and the result."""
        machine, settings = Machine.detect(), check.settings
        sizes = [stage.world_size for stage in check.loop.stages(settings)]
        try:
            placed = machine.place(replace(settings, world_size=max(sizes)))
        except UsageError as error:
            if max(sizes) <= self.settings.world_size:
                raise
            # The reader's own world size fits. It is this check that wants more ranks.
            machine.place(replace(settings, world_size=self.settings.world_size))
            reason = f"This check needs {max(sizes)} ranks: {error}"
            return check, check.result("unsupported", reason, machine.describe(settings))
        check = replace(check, settings=replace(placed, world_size=settings.world_size))
        for size in sizes:
            sized = replace(settings, world_size=size)
            try:
                workload = workloads.for_settings(sized, placed.device, check.loop.stages_per_rank)
            except UsageError as error:
                if (
                    settings.model == self.settings.model
                    or sized.topology != self.settings.topology
                ):
                    raise
                # The reader's own model fits this mesh. It is this check's model that does not.
                reason = f"This check has a model of its own. {error}"
                return check, check.result("unsupported", reason, machine.describe(placed))
        check = replace(check, workload=workload)
        if obstacle := _obstacle(check, machine, max(sizes), needs_gpu):
            return check, check.result("unsupported", obstacle, machine.describe(placed))
        with progress(check.name) as on_status:
            return check_recipe(check, machine, on_status)

    def _overridden(self, used: Settings, overrides: Mapping[str, object]) -> list[Remark]:
        """Return a note for each parameter that the reader changed and this check overrides."""
        default, notes = Settings(), []
        for name in dict.fromkeys([*overrides, "backend"]):
            asked = getattr(self.settings, name)
            if asked not in (getattr(default, name), getattr(used, name)):
                shown = asked.name if isinstance(asked, workloads.Workload) else asked
                notes.append(Remark(Note.OVERRIDDEN, name=name, value=shown))
        return notes


def _directories(results_dir: Path | None) -> list[Path]:
    return [Path(one) for one in (results_dir, os.environ.get(RESULTS_COPY)) if one]


def _announce(result: Result, results_dir: Path | None, *, stop: bool = True) -> Result:
    """Show and save a result.

    With `stop`, raise CheckFailed if a recommended recipe did not pass.
    """
    show(result)
    for directory in _directories(results_dir):
        result.save(directory)
    if stop and result.recommended and result.verdict != "pass":
        raise CheckFailed(repr(result))
    return result


def _obstacle(
    check: RecipeRequest, machine: Machine, ranks: int, needs_gpu: str | None
) -> str | None:
    """Say why the check cannot run on this machine, or return None if it can."""
    framework, advice = check.framework, f"Run it with a GPU for each of {ranks} ranks."
    if absence := framework.absence():
        return absence
    if check.settings.device == "cpu":
        return needs_gpu and f"{needs_gpu} {advice}"
    if framework.xla:
        return "torch-xla has no CUDA backend. Use device=cpu, or PJRT_DEVICE=TPU."
    if machine.gpus < ranks and not framework.shares_gpus:
        return f"Under {framework.packages[0]}, ranks cannot share a GPU. {advice}"
    return None
