"""Observations on disk. Tensors are written and read one at a time, so memory stays flat."""

import hashlib
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..files import write_atomic
from ..plan import Stage
from ..result import RankFacts


@dataclass(frozen=True)
class Stored:
    """A tensor on disk, named by its content: replicas that agree share one file."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    def load(self) -> Tensor:
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype)
        raw = torch.from_numpy(np.fromfile(self.path, dtype=np.uint8))
        return raw.view(self.dtype).reshape(self.shape)


def raw_bytes(tensor: Tensor) -> memoryview:
    tensor = tensor.detach()
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    flat = torch.empty(dense.numel(), dtype=dense.dtype)
    flat.view(dense.shape).copy_(dense)
    return flat.view(torch.uint8).numpy().data


@dataclass(frozen=True)
class Step:
    """One rank just after an optimizer step."""

    loss: float
    gradients: dict[str, Stored | None]
    weights: dict[str, Stored]
    buffers: dict[str, Stored]
    shares_buffers: bool  # DDP sends rank 0's buffers to the others before each forward pass.
    float32_flags: dict[str, str]


@dataclass(frozen=True)
class Run:
    """The record of one run: `subject` or `control`."""

    scratch: Path
    name: str

    @property
    def directory(self) -> Path:
        return self.scratch / self.name

    def store(self, tensor: Tensor) -> Stored:
        data = raw_bytes(tensor)
        path = self.scratch / "tensors" / hashlib.sha256(data).hexdigest()
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_atomic(path, data)
        return Stored(path, tensor.dtype, tuple(tensor.shape))

    def write(self, rank: int, number: int, step: Step, facts: RankFacts) -> None:
        self.directory.mkdir(exist_ok=True)
        write_atomic(self.directory / f"rank{rank}.step{number}", pickle.dumps(step))
        write_atomic(self.directory / f"rank{rank}.facts{number}", pickle.dumps(facts))

    def step(self, rank: int, number: int) -> Step | None:
        path = self.directory / f"rank{rank}.step{number}"
        if not path.exists():
            return None
        step: Step = pickle.loads(path.read_bytes())
        here = self.scratch / "tensors"  # It may have been written on another node.
        tables: list[dict[str, Any]] = [step.gradients, step.weights, step.buffers]
        for table in tables:
            table |= {n: replace(s, path=here / s.path.name) for n, s in table.items() if s}
        return step

    def facts(self, rank: int, steps: range) -> RankFacts:
        """What the rank knew at the last of `steps` that it recorded."""
        for number in reversed(steps):
            if (path := self.directory / f"rank{rank}.facts{number}").exists():
                return pickle.loads(path.read_bytes())
        return RankFacts()

    def steps(self, stages: list[Stage]) -> list[list[Step]]:
        """The steps that every rank recorded, as `[step - 1][rank]`."""
        found: list[list[Step]] = []
        for stage in stages:
            for number in stage.steps:
                recorded = (self.step(rank, number) for rank in range(stage.world_size))
                if len(ranks := [step for step in recorded if step]) < stage.world_size:
                    return found
                found.append(ranks)
        return found
