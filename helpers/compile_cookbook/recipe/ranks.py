"""What a check runs on each rank."""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core import patches, torch_private
from ..core.recording import Event
from ..core.seeding import seed_all
from ..core.spec import RunSpec
from ..core.store import Store
from ..instrument import cuda_emulation
from ..instrument.compilation import CompilationWatcher
from ..instrument.compiler import xla
from ..instrument.compiler.graphs import GraphWatcher
from ..instrument.hooks import OptimizerHooks
from ..instrument.hyperparameters import HyperparameterWatcher
from ..instrument.inspection.names import copies_of_parameters
from ..instrument.rank import Rank
from ..instrument.recorder import OpenStep, Recorder
from ..instrument.unclipped import record_total_norm
from ..launch.in_rank.as_main import run_as_main
from ..launch.in_rank.worker import own_rank
from ..workloads.plan import Plan, Stage
from .job import Job


@dataclass(frozen=True)
class RecipeRun:
    """What a rank needs to know about its run.

    `name` and `followed` are folder names without their parent, because the scratch directory has a
    different path on another node.
    """

    plan: Plan
    spec: RunSpec
    name: str
    followed: str | None


def _instrument(run: RecipeRun, stage: Stage, scratch: Path) -> Recorder:
    """Start recording on this rank and configure the compiler, before the recipe starts."""
    plan, spec = run.plan, run.spec
    if plan.emulates_cuda:
        cuda_emulation.install(stage.world_size)
    # DDP reads optimize_ddp in its constructor, so it is set now. It is left untouched if the
    # default was asked for, or if a script is being run.
    asked = plan.settings.optimize_ddp
    torch_private.configure_compiler(
        optimize_ddp=None if asked is True or plan.script else asked, fallback_random=plan.random
    )
    watcher = GraphWatcher
    if plan.xla_devices:
        xla.configure(plan.xla_devices, eager=not spec.compiled)
        if not (spec.compiled and plan.settings.backend == "openxla"):
            watcher = xla.XlaWatcher
    followed = Store(scratch, run.followed) if run.followed else None
    options = {"steps": stage.steps, "model_size": plan.model_size, "watcher": watcher}
    rank = Rank(spec, Store(scratch, run.name), followed, options)
    CompilationWatcher(rank.recorder)
    HyperparameterWatcher(rank.recorder)
    if plan.loop.clip_norm is not None:
        record_total_norm(rank.recorder)
    if spec.compiled:
        _look_for_a_copy(rank.recorder)
    else:
        _note_what_optimizers_hold(rank.recorder)
    rank.apply_changes()
    return rank.recorder


def _look_for_a_copy(recorder: Recorder) -> None:
    """Note whether the recipe keeps a copy of its parameters, such as an EMA.

    An EMA that never moves does not show in the gradients, so the check then needs an eager run.
    """

    def look(step: OpenStep) -> None:
        if not recorder.losses:
            copies = copies_of_parameters(step, recorder.models)
            if any(id(tensor) not in step.names for _, tensor in copies):
                recorder.store.note(Event.KEEPS_A_COPY)

    recorder.on_begin.append(look)


def _note_what_optimizers_hold(recorder: Recorder) -> None:
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        groups = vars(optimizer).get("param_groups", [])
        recorder.models.note_stepped([one for group in groups for one in group["params"]])

    register_optimizer_step_pre_hook(before_step)


def train_on_rank(
    train: Callable[[Job], object], run: RecipeRun, stage: Stage, scratch: Path
) -> object:
    plan, rank = replace(run.plan, scratch=scratch), own_rank()
    device = torch.device("xla") if plan.xla_devices else plan.claim_device()
    recorder = _instrument(run, stage, scratch)
    if plan.emulates_cuda:
        device = torch.device("cuda", rank)
    job = Job(plan, stage, rank, device, recorder)
    first = stage.steps.start
    seed_all(plan.settings.seed, "rank", plan.topology(first).data_rank(rank), first)
    returned = train(job)
    recorder.end_run()
    return returned


def _watch_saves(recorder: Recorder, plan: Plan) -> None:
    """Treat what a script passes to `torch.save` under the key "model" as its checkpoint."""

    @patches.around(torch, "save", patches.Layer.OBSERVER)
    def watched_save(save: Any, saved: Any, *args: Any, **kwargs: Any) -> None:
        save(saved, *args, **kwargs)
        if recorder.losses and isinstance(saved, dict) and isinstance(saved.get("model"), dict):
            recorder.record_checkpoint(plan.build_model(), saved["model"])


def script_on_rank(path: Path, run: RecipeRun, scratch: Path) -> None:
    """Run a script on this rank, under torchrun.

    To test a restart, the last rank kills itself, and torchrun's next attempt is the second stage.
    """
    plan = run.plan
    stage = plan.stages[-1 if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) else 0]
    recorder = _instrument(run, stage, scratch)
    dies = stage != plan.stages[-1] and own_rank() == stage.world_size - 1

    def before_backward() -> None:
        if dies and recorder.number not in stage.steps:
            os.kill(os.getpid(), signal.SIGKILL)

    given = [index for index, text in enumerate(sys.argv) if Path(text).absolute() == path]
    if not given:
        raise RuntimeError(f"The launcher was not told to run {path.name}.")
    OptimizerHooks(recorder, before_backward=before_backward).install()
    _watch_saves(recorder, plan)
    run_as_main(path, sys.argv[given[0] :])
    recorder.end_run()
