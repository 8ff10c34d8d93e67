"""A recipe's check, from the request to the result."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..check.asking import CauseSearch, Check
from ..check.baselines.one_process import OneProcessBaseline
from ..check.engine import run_check
from ..check.result import with_findings
from ..core.errors import UnsuitableModel, Unsupported, UsageError
from ..core.formats.results import LAUNCHER_RANK, Failure
from ..core.spec import RunSpec
from ..instrument.changes import Inspect
from ..launch.client import Launcher
from ..launch.machine import Machine
from ..report.result import Result, with_notes
from ..report.sentences.verdict import what_happened
from ..workloads.plan import Plan
from .notes import notes
from .request import RecipeRequest
from .runs import RecipeRuns
from .workload_trial import WorkloadFacts, try_workload

_built_in_workloads: dict[object, WorkloadFacts] = {}


def main_runs(world_size: int) -> tuple[RunSpec, RunSpec]:
    """Specify the compiled run and the eager run.

    The eager run takes on the compiled run's weights after each step.
    """
    compiled = RunSpec("the recipe", compiled=True, world_size=world_size)
    return compiled, RunSpec("without compile", False, world_size, compiled, (Inspect(),))


def check_recipe(
    request: RecipeRequest, machine: Machine, on_status: Callable[[str], None]
) -> tuple[RecipeRequest, Result]:
    """Run one check. `request.settings` must have come from `machine.place`.

    The request is returned too, now with the model's interface, which a timing needs.
    """
    started, settings = time.monotonic(), request.settings
    with Launcher(
        use_gpus=settings.device == "cuda",
        preload=(*request.framework.preload, __name__),
        remote=bool(settings.ray_address),
    ) as launcher:
        plan = request.plan(launcher.scratch)
        most_ranks = max(stage.world_size for stage in plan.stages)
        runs = RecipeRuns(request, plan, launcher, max(1, machine.cores // most_ranks), on_status)
        workload = _workload_facts(runs, plan)
        machine.require_room(replace(settings, world_size=most_ranks), workload.model_bytes)
        where = machine.reference_device(settings, workload.model_size, workload.moments)
        request = replace(request, interface=workload.interface)
        plan = replace(
            plan,
            interface=workload.interface,
            random=workload.random,
            stateful=workload.stateful,
            model_size=workload.model_size,
            reference_on_host=where != settings.device,
        )
        runs = RecipeRuns(request, plan, launcher, runs.threads, on_status)
        hardware = machine.describe(settings, workload.gpu)
        may_draw = workload.draws or workload.stateful
        check = Check(
            runs,
            *main_runs(plan.settings.world_size),
            OneProcessBaseline(plan, runs.in_one_process, {}, workload.has_buffers, may_draw),
            settings.steps,
            settings.timeout,
            divides_model=settings.tp_size * settings.pp_size > 1,
            is_tensor_parallel=settings.tp_size > 1,
            # The known faults and the search are about Dynamo, which XLA does not use.
            cause_search=CauseSearch.NONE if request.framework.xla else CauseSearch.FURTHER_RUNS,
        )
        compiled = runs.get(check.compiled)
        for failure in compiled.failures:
            # Steps that were recorded, or another rank's own error, must still be judged.
            is_unsuitable = failure.exception == UnsuitableModel.__name__
            is_unsuitable &= failure is compiled.failures[0] and not compiled.steps
            by_launcher = (
                failure.rank == LAUNCHER_RANK and failure.exception == Unsupported.__name__
            )
            if by_launcher or is_unsuitable:
                reason = failure.summary.partition(": ")[2]
                return request, request.result("unsupported", reason, hardware)
        result = with_findings(request.result("inconclusive", "", hardware), run_check(check))
    return request, replace(
        with_notes(result, notes(plan, compiled, runs.was_exposed)),
        seconds=round(time.monotonic() - started, 1),
        returned=compiled.returned,
        logs=runs.logs(),
    )


def _workload_facts(runs: RecipeRuns, plan: Plan) -> WorkloadFacts:
    """Try the workload in one process.

    The outcome is cached only for a built-in workload, because the code of any other may change
    between checks.
    """
    settings = plan.settings
    built_in = isinstance(settings.model, str) and ":" not in settings.model and not plan.loop.adapt
    sizes = plan.batch_size, settings.sequence_length, settings.depth, settings.experts
    key = settings.model, settings.device, settings.precision, settings.seed, sizes
    if built_in and key in _built_in_workloads:
        return _built_in_workloads[key]
    found = runs.in_one_process("trying the workload", partial(try_workload, plan))
    if isinstance(found, Failure):
        raise UsageError(
            f"The workload does not run even in one process, with no wrapper and no compile: "
            f"it {what_happened(found)}.\n\n{found.story}"
        )
    return _built_in_workloads.setdefault(key, found) if built_in else found
