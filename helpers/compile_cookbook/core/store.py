"""A recording on disk. Tensors are written and read one at a time, so memory stays flat."""

import hashlib
import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .files import safe_stem, write_atomic
from .recording import Event, Recording, Sketched, Step
from .results import Failure, RankFacts
from .sketch import sketch

Part = Literal[
    "step", "facts", "checkpoint", "audit", "compilation", "probes", "vote", "survey", "times"
]


@dataclass(frozen=True)
class Stored:
    """A tensor on disk, named by its content: replicas that agree share one file."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    def load(self) -> Tensor:
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        raw = torch.from_numpy(np.fromfile(self.path, dtype=np.uint8))
        return raw.view(self.dtype).reshape(self.shape)


def raw_bytes(tensor: Tensor) -> memoryview:
    tensor = tensor.detach()
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    flat = torch.empty(dense.numel(), dtype=dense.dtype, device="cpu")
    flat.view(dense.shape).copy_(dense)
    return flat.view(torch.uint8).numpy().data


class _Pickler(pickle.Pickler):
    """Leaves the folder out of a tensor's path, since another node may read the record."""

    def persistent_id(self, value: object) -> str | None:
        return value.name if isinstance(value, Path) else None


class _Unpickler(pickle.Unpickler):
    folder: Path

    def persistent_load(self, name: str) -> Path:
        return self.folder / name


@dataclass(frozen=True)
class Store:
    """The files of one run. The runs of a check share one folder of tensors."""

    scratch: Path
    name: str

    @property
    def directory(self) -> Path:
        (path := self.scratch / self.name).mkdir(exist_ok=True)
        return path

    def put_tensor(self, tensor: Tensor) -> Stored:
        data = raw_bytes(tensor)
        path = self.scratch / "tensors" / hashlib.sha256(data).hexdigest()
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_atomic(path, data)
        return Stored(path, tensor.dtype, tuple(tensor.shape))

    def put_sketch(self, tensor: Tensor, *, with_sample: bool) -> Sketched:
        sums, numel = sketch(tensor), max(1, tensor.numel())
        dense = tensor.to_dense() if with_sample else None
        sample = None if dense is None else self.put_tensor(dense.flatten()[:: 1 + numel // 4096])
        return Sketched(
            self.put_tensor(sums), tensor.dtype, float(sums.norm()) / numel**0.5, sample
        )

    def put(self, part: Part, rank: int, number: int, value: object) -> None:
        _Pickler(buffer := io.BytesIO()).dump(value)
        write_atomic(self.directory / f"rank{rank}.{part}{number}", buffer.getvalue())

    def get(self, part: Part, rank: int, numbers: Iterable[int]) -> Any:
        """What the rank wrote at the last of these steps at which it wrote anything, or None."""
        for number in sorted(numbers, reverse=True):
            if (path := self.directory / f"rank{rank}.{part}{number}").exists():
                reader = _Unpickler(io.BytesIO(path.read_bytes()))
                reader.folder = self.scratch / "tensors"
                return reader.load()
        return None

    def note_backend(self, name: str) -> None:
        """Called as a compile starts, since it may be the last thing that the rank does."""
        (self.directory / f"{safe_stem(name)}.backend").touch()

    def note(self, event: Event) -> None:
        (self.directory / f"{event}.event").touch()

    def events(self) -> frozenset[Event]:
        return frozenset(Event(path.stem) for path in self.directory.glob("*.event"))

    def read(
        self, launches: Iterable[tuple[range, int]], failures: list[Failure], timed_out: bool
    ) -> Recording:
        """`launches` has the steps and the world size of each start. A restart makes two."""
        steps: list[list[Step]] = []
        ranks: dict[int, RankFacts] = {}
        for numbers, world_size in launches:
            for number in numbers:
                recorded = [self.get("step", rank, [number]) for rank in range(world_size)]
                if number > len(steps) + 1 or None in recorded:
                    break
                steps.append(recorded)
            for rank in range(world_size):
                facts = self.get("facts", rank, numbers) or RankFacts()
                ranks[rank] = _across_restart(ranks[rank], facts) if rank in ranks else facts
        backends = sorted(path.stem for path in self.directory.glob("*.backend"))
        return Recording(steps, list(ranks.values()), failures, timed_out, backends)


def _across_restart(before: RankFacts, after: RankFacts) -> RankFacts:
    """What the rank ended with, except that it must have compiled on both sides."""
    if not after.losses:
        return before
    return replace(
        after,
        compiled_share=min(before.compiled_share, after.compiled_share),
        uncompiled_steps=before.uncompiled_steps + after.uncompiled_steps,
        gave_up=before.gave_up or after.gave_up,
        recompiles=before.recompiles + after.recompiles,
        losses=before.losses + after.losses,
    )
