"""The functions that a check sends to other processes."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from . import torch_private
from .job import Job
from .judge.audit import audit
from .launch.worker import own_rank
from .observe import structure, xla
from .observe.graphs import GraphWatcher
from .observe.recorder import Recorder
from .observe.script import run_script
from .observe.store import Run, raw_bytes
from .plan import Plan, Stage
from .seeding import seed_all, torch_random_state

__all__ = ["Survey", "audit", "script_on_rank", "survey", "train_on_rank"]


def _recorder(plan: Plan, stage: Stage, rank: int, control: bool) -> Recorder:
    """Also sets the compiler up, which must happen before the recipe starts."""
    # DDP reads optimize_ddp in its constructor. The default is left to whatever reached this rank,
    # and a script is left to itself.
    asked = plan.settings.optimize_ddp
    torch_private.configure_compiler(
        optimize_ddp=None if asked is True or plan.script else asked, fallback_random=plan.random
    )
    if plan.xla_devices:
        xla.configure(plan.xla_devices, control=control)
    without_dynamo = plan.xla_devices and (control or plan.settings.backend != "openxla")
    graphs = xla.XlaWatcher() if without_dynamo else GraphWatcher()
    subject = Run(plan.scratch, "subject")
    if not control:
        return Recorder(plan, stage, rank, subject, None, graphs)
    torch.compiler.set_stance("force_eager")
    return Recorder(plan, stage, rank, Run(plan.scratch, "control"), subject, graphs)


def train_on_rank(
    train: Callable[[Job], object], plan: Plan, stage: Stage, control: bool, scratch: Path
) -> object:
    plan, rank = replace(plan, scratch=scratch), own_rank()
    device = torch.device("xla") if plan.xla_devices else plan.claim_device()
    recorder = _recorder(plan, stage, rank, control)
    seed_all(plan.settings.seed, "rank", plan.data_rank(rank), stage.steps.start)
    return train(Job(plan, stage, rank, device, recorder))


def script_on_rank(path: Path, plan: Plan, control: bool, scratch: Path) -> None:
    """A restart is torchrun's here: the last rank is killed, and the next attempt is stage two."""
    plan, rank = replace(plan, scratch=scratch), own_rank()
    stage = plan.stages[-1 if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) else 0]
    dies = stage != plan.stages[-1] and rank == stage.world_size - 1
    recorder = _recorder(plan, stage, rank, control)
    run_script(path, recorder, len(stage.steps) + 1 if dies else None)


@dataclass(frozen=True)
class Survey:
    model_bytes: int
    sizes: dict[str, int]
    random: bool
    gpu: str | None


def survey(plan: Plan) -> Survey:
    """Try the workload in one process, so that a mistake in it is not blamed on a recipe."""
    device = plan.claim_device()
    model = plan.build_model()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model() returned a {type(model).__name__}, not an nn.Module")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("the model has no parameter to train")
    if _digest(model.state_dict()) != _digest(plan.build_model().state_dict()):
        raise ValueError("model() gives other weights each time, even with the generators seeded")
    batch = plan.micro_batches(1, 0, device)[0]
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise TypeError("batch(index, size) must return a pair, (inputs, targets)")
    if _digest(batch) != _digest(plan.micro_batches(1, 0, device)[0]):
        raise ValueError("batch(index, size) gives other data each time for the same index")
    model.to(device)
    plan.workload.optimizer(model.parameters())
    state = torch_random_state()
    with plan.autocast():
        loss = plan.workload.loss(model(batch[0]), batch[1])
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise TypeError("loss(outputs, targets) must return one number that has a gradient")
    return Survey(
        model_bytes=sum(parameter.nbytes for parameter in model.parameters()),
        sizes={name: tensor.numel() for name, tensor in structure.parameters(model).items()},
        random=not all(map(torch.equal, state, torch_random_state())),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    )


def _digest(tree: object) -> bytes:
    digest = hashlib.sha256()

    def add(tensor: Tensor) -> Tensor:
        digest.update(raw_bytes(tensor))
        return tensor

    torch_private.map_tensors(add, tree)
    return digest.digest()
