"""The computation that a check is about, in the form that every one of its runs shares."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .seeding import seeded
from .settings import Settings
from .torch_private import map_tensors
from .workloads import Workload


@dataclass(frozen=True)
class Plan:
    settings: Settings  # With `auto` decided.
    workload: Workload
    scratch: Path
    accumulate: int = 1
    clip_norm: float | None = None
    random: bool = False  # The forward pass draws random numbers.

    @property
    def batch_size(self) -> int:
        return self.settings.batch_size or self.workload.batch_size

    def claim_device(self) -> torch.device:
        """This process's device. NCCL needs it to be current before the process group is made."""
        if self.settings.device == "cpu":
            return torch.device("cpu")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.cuda.init()
        return device

    def build_model(self) -> nn.Module:
        """The same initial weights in every process."""
        with seeded(self.settings.seed, "model"):
            return self.workload.model()

    def micro_batches(self, step: int, rank: int, device: torch.device) -> list[tuple[Any, Any]]:
        """What `rank` trains on in `step`, which counts from 1."""
        first = ((step - 1) * self.settings.world_size + rank) * self.accumulate
        batches = []
        for index in range(first, first + self.accumulate):
            with seeded(self.settings.seed, "batch", index):
                batch = self.workload.batch(index, self.batch_size)
            batches.append(map_tensors(lambda tensor: tensor.to(device), batch))
        return batches

    def autocast(self) -> AbstractContextManager[Any]:
        enabled = self.settings.precision == "bf16"
        return torch.autocast(self.settings.device, dtype=torch.bfloat16, enabled=enabled)
