"""The functions that a check sends to other processes."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from . import torch_private
from .job import Job
from .judge.audit import audit
from .observe import structure
from .observe.recorder import Recorder
from .observe.store import Run, raw_bytes
from .plan import Plan, Stage
from .seeding import seed_all, torch_random_state

__all__ = ["Survey", "audit", "survey", "train_on_rank"]


def train_on_rank(
    train: Callable[[Job], object], plan: Plan, stage: Stage, control: bool
) -> object:
    rank, device = int(os.environ["RANK"]), plan.claim_device()
    # DDP reads optimize_ddp in its constructor, so it is set before the recipe starts.
    torch_private.configure_compiler(
        optimize_ddp=plan.settings.optimize_ddp, fallback_random=plan.random
    )
    subject = Run(plan.scratch, "subject")
    if control:
        torch.compiler.set_stance("force_eager")
        recorder = Recorder(plan, stage, rank, Run(plan.scratch, "control"), follow=subject)
    else:
        recorder = Recorder(plan, stage, rank, subject, follow=None)
    seed_all(plan.settings.seed, "rank", plan.data_rank(rank), stage.steps.start)
    return train(Job(plan, stage, rank, device, recorder))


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
