"""The computation that a check is about, in the form that every one of its runs shares."""

import math
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.errors import UsageError
from ..core.plain import mark_plain
from ..core.seeding import seeded
from ..core.settings import Settings
from ..core.topology import Topology
from ..core.torch_private import map_tensors
from .layers import Layers
from .workload import Workload


@dataclass(frozen=True)
class Stage:
    """The steps that one set of processes runs. A check with a restart has two."""

    steps: range
    world_size: int


@dataclass(frozen=True)
class Loop:
    """What the training function does beyond a plain loop. The reference must do the same."""

    accumulate: int = 1
    clip_norm: float | None = None
    param_dtype: torch.dtype | None = None
    restart_after: int | None = None
    restart_world_size: int | None = None
    stages_per_rank: int = 1  # The number of pipeline stages on each rank.
    # A change to the model, such as adding LoRA's layers.
    adapt: Callable[[nn.Module], nn.Module] | None = None

    def stages(self, settings: Settings) -> list[Stage]:
        """Split the steps at the restart, if there is one.

        Raise UsageError if a field is invalid.
        """
        for name in ("accumulate", "restart_world_size", "stages_per_rank"):
            value = getattr(self, name)
            is_left_out = value is None and name == "restart_world_size"
            if not is_left_out and not (type(value) is int and value > 0):
                raise UsageError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if self.clip_norm is not None and not 0 < self.clip_norm < math.inf:
            raise UsageError(f"clip_norm must be above 0, or None, not {self.clip_norm!r}.")
        if not (self.adapt is None or callable(self.adapt)):
            raise UsageError(f"adapt must be a function of the model, not {self.adapt!r}.")
        if self.param_dtype not in (None, torch.bfloat16):
            raise UsageError(f"param_dtype must be torch.bfloat16 or None, not {self.param_dtype}.")
        steps = range(1, settings.steps + 1)
        if self.restart_after is None:
            if self.restart_world_size is not None:
                raise UsageError("restart_world_size needs restart_after.")
            return [Stage(steps, settings.world_size)]
        if self.restart_after not in steps[:-1]:
            raise UsageError(
                f"A restart needs a step before it and a step after it, but restart_after="
                f"{self.restart_after} and steps={settings.steps}. Use steps=2 or more."
            )
        return [
            Stage(steps[: self.restart_after], settings.world_size),
            Stage(steps[self.restart_after :], self.restart_world_size or settings.world_size),
        ]


@dataclass(frozen=True)
class ModelInterface:
    """How the model is called and how its parts are named, as trying the workload showed."""

    unpacks_inputs: bool = False
    layers: Layers = field(default_factory=dict)

    def forward(self, model: Callable[..., Any], inputs: Any) -> Any:
        if not self.unpacks_inputs:
            return model(inputs)
        return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)


@dataclass(frozen=True)
class Plan:
    settings: Settings  # Each `auto` has been replaced by its value.
    workload: Workload
    scratch: Path
    loop: Loop
    script: Path | None = None  # If set, this script runs in place of a training function.
    xla_devices: int = 0  # Under XLA, the number of devices that the single process drives.
    emulates_cuda: bool = False  # The ranks run on the CPU, and are told that they have GPUs.
    # The remaining fields come from `try_workload` in recipe/workload_trial.py.
    interface: ModelInterface = field(default_factory=ModelInterface)
    random: bool = False  # The forward pass draws random numbers.
    stateful: bool = False  # The model gives a different loss each time, even when seeded.
    model_size: int = 0  # The model's number of parameters.
    reference_on_host: bool = False  # The float64 reference is too large for the GPU.

    @cached_property
    def stages(self) -> list[Stage]:
        return self.loop.stages(self.settings)

    def topology(self, step: int) -> Topology:
        size = next(stage.world_size for stage in self.stages if step in stage.steps)
        return replace(self.settings.topology, world_size=size)

    def data_size(self, step: int) -> int:
        """How many different batches a step has."""
        return self.topology(step).dp_size

    @property
    def batch_size(self) -> int:
        return self.settings.batch_size or self.workload.batch_size

    def claim_device(self) -> torch.device:
        """Select and return this process's device.

        NCCL needs it to be current before the process group is created.
        """
        if self.settings.device == "cpu":
            return torch.device("cpu")
        torch.backends.cudnn.allow_tf32 = False  # Otherwise float32 convolutions would use TF32.
        if (ray := sys.modules.get("ray")) and ray.is_initialized():  # Ray Train has set it.
            return torch.device("cuda", torch.cuda.current_device())
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.cuda.init()
        return device

    def build_model(self, *, adapted: bool = True) -> nn.Module:
        """Build the model, with the same initial weights in every process."""
        with seeded(self.settings.seed, "model"):
            model = self.workload.model()
            if isinstance(model, nn.Module):  # `try_workload` reports anything else as an error.
                mark_plain(model)
            return self.loop.adapt(model) if adapted and self.loop.adapt else model

    def micro_batches(self, step: int, data_rank: int, device: torch.device) -> list[Any]:
        """What a data-parallel rank trains on in `step`, which counts from 1."""
        first = (sum(map(self.data_size, range(1, step))) + data_rank) * self.loop.accumulate
        batches = []
        for index in range(first, first + self.loop.accumulate):
            with seeded(self.settings.seed, "batch", index):
                batch = self.workload.batch(index, self.batch_size)
            batches.append(map_tensors(lambda tensor: tensor.to(device), batch))
        return batches

    def autocast(self, device: str | None = None) -> AbstractContextManager[Any]:
        enabled = self.settings.precision == "bf16"
        return torch.autocast(device or self.settings.device, dtype=torch.bfloat16, enabled=enabled)
