"""A DDP job in low precision, for low_precision.py. Its arguments: MODEL PRECISION SEED FACTOR."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from compile_cookbook.workloads import Workload, resolve

name, precision, seed, factor = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])


def _random(*shape: int, targets: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    return lambda index, size: (x := torch.randn(size, *shape), targets(x.flatten(1)))


def convolutions() -> Workload:
    def stage(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]

    return Workload(
        lambda: nn.Sequential(
            *stage(3, 16), *stage(16, 32), *stage(32, 32), nn.Flatten(), nn.Linear(128, 10)
        ),
        _random(3, 16, 16, targets=lambda x: x[:, :10].argmax(1)),
        F.cross_entropy,
        batch_size=8,
    )


def regression() -> Workload:
    """One number comes out for one sample, so its rounding is a factor of every gradient."""
    return Workload(
        lambda: nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.LayerNorm(64), nn.Linear(64, 1)),
        _random(16, targets=lambda x: x[:, :1].float()),
        F.mse_loss,
        batch_size=1,
    )


class Task(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.model(inputs)
        output = getattr(output, "logits", output).float()
        if factor != 1 and torch.compiler.is_compiling():
            output = output + (factor - 1) * (output - output.detach())
        return output


own = {"convolutions": convolutions, "regression": regression}
workload = own[name]() if name in own else resolve(name)
dist.init_process_group("gloo")
torch.manual_seed(2 * seed + dist.get_rank())
dtype = torch.bfloat16 if precision == "weights" else torch.float32
task = Task(workload.model()).to(dtype)
task.compile()
model = nn.parallel.DistributedDataParallel(task)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    inputs, targets = workload.batch(6 * seed + 2 * step + dist.get_rank(), workload.batch_size)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        output = model(inputs.to(dtype) if inputs.is_floating_point() else inputs)
    workload.loss(SimpleNamespace(logits=output) if name == "llama" else output, targets).backward()
    optimizer.step()
    optimizer.zero_grad()
