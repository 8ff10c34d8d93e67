"""What a check runs on each rank."""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..core import torch_private
from ..core.recording import RunSpec
from ..core.seeding import seed_all
from ..launch.as_main import run_as_main
from ..launch.worker import own_rank
from ..observe import xla
from ..observe.graphs import GraphWatcher
from ..observe.hooks import OptimizerHooks
from ..observe.recorder import Recorder
from ..workloads.plan import Plan, Stage
from .job import Job


def _recorder(plan: Plan, stage: Stage, spec: RunSpec) -> Recorder:
    """Also sets the compiler up, which must happen before the recipe starts."""
    # DDP reads optimize_ddp in its constructor. The default is left to whatever reached this rank,
    # and a script is left to itself.
    asked = plan.settings.optimize_ddp
    torch_private.configure_compiler(
        optimize_ddp=None if asked is True or plan.script else asked, fallback_random=plan.random
    )
    watcher = GraphWatcher
    if plan.xla_devices:
        xla.configure(plan.xla_devices, control=not spec.compiled)
        if not (spec.compiled and plan.settings.backend == "openxla"):
            watcher = xla.XlaWatcher
    return Recorder(
        spec,
        plan.scratch,
        steps=stage.steps,
        model_size=plan.model_size,
        watcher=watcher,
    )


def train_on_rank(
    train: Callable[[Job], object], plan: Plan, stage: Stage, spec: RunSpec, scratch: Path
) -> object:
    plan, rank = replace(plan, scratch=scratch), own_rank()
    device = torch.device("xla") if plan.xla_devices else plan.claim_device()
    job = Job(plan, stage, rank, device, _recorder(plan, stage, spec))
    first = stage.steps.start
    seed_all(plan.settings.seed, "rank", plan.topology(first).data_rank(rank), first)
    return train(job)


def _watch_saves(recorder: Recorder, plan: Plan) -> None:
    """What a script saves under "model" is its checkpoint."""
    save = torch.save

    def watched_save(saved: Any, *args: Any, **kwargs: Any) -> None:
        save(saved, *args, **kwargs)
        if recorder.losses and isinstance(saved, dict) and isinstance(saved.get("model"), dict):
            recorder.record_checkpoint(plan.build_model(), saved["model"])

    vars(torch)["save"] = watched_save


def script_on_rank(path: Path, plan: Plan, spec: RunSpec, scratch: Path) -> None:
    """A restart is torchrun's here: the last rank is killed, and the next attempt is stage two."""
    stage = plan.stages[-1 if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) else 0]
    recorder = _recorder(replace(plan, scratch=scratch), stage, spec)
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
