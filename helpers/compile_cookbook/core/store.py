"""A recording on disk. Tensors are written and read one at a time, so memory stays flat."""

import hashlib
import io
import pickle
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from .by_name import NamedStep
from .formats.results import Failure, RankFacts
from .observations import Compilation, Inspection
from .placements import CompileSites, Times
from .projection import projection
from .recording import Event, Projected, Recording, Step, Values
from .steps import side_by_side
from .system.files import safe_stem, write_atomic, write_new
from .training import Training

T = TypeVar("T")
_LARGEST_INLINE_BYTES = 2048

RecordKind = Literal[
    "step",
    "facts",
    "checkpoint",
    "inspection",
    "compilation",
    "probes",
    "progress",
    "ending",
    "saves",
    "stall",
    "sites",
    "times",
    "variables",
    "training",
    "worker",
    "saved_files",
    "snapshots",
    "files_read",
    "named",
    "kept",
    "samples",
    "sample_digests",
]


@dataclass(frozen=True)
class Stored:
    """A tensor on disk, named by its content: replicas that agree share one file."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    def load(self) -> Tensor:
        raw = torch.from_numpy(np.fromfile(self.path, dtype=np.uint8))
        return raw.view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Inline:
    """A tensor so small that it is kept inside its step's record, since a file would cost more."""

    data: bytes
    dtype: torch.dtype
    shape: tuple[int, ...]

    def load(self) -> Tensor:
        if not self.data:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        raw = torch.frombuffer(bytearray(self.data), dtype=torch.uint8)
        return raw.view(self.dtype).reshape(self.shape)


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return the tensor's elements as contiguous bytes on the CPU."""
    tensor = tensor.detach()
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    flat = torch.empty(dense.numel(), dtype=dense.dtype, device="cpu")
    flat.view(dense.shape).copy_(dense)
    return flat.view(torch.uint8).numpy().data


class _Pickler(pickle.Pickler):
    """Stores a tensor's path without its folder, because another node may read the record."""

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
        path = self.scratch / self.name
        path.mkdir(exist_ok=True)
        return path

    def put_tensor(self, tensor: Tensor) -> Values:
        data = raw_bytes(tensor)
        if len(data) <= _LARGEST_INLINE_BYTES:
            return Inline(bytes(data), tensor.dtype, tuple(tensor.shape))
        path = self.scratch / "tensors" / hashlib.sha256(data).hexdigest()
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_atomic(path, data)
        return Stored(path, tensor.dtype, tuple(tensor.shape))

    def put_projection(self, tensor: Tensor, *, with_sample: bool) -> Projected:
        """Store a random projection of `tensor`. `with_sample` also keeps up to 4,096 elements."""
        sums, numel = projection(tensor), max(1, tensor.numel())
        sample = None
        if with_sample:
            stride = 1 + numel // 4096
            sample = self.put_tensor(tensor.to_dense().flatten()[::stride])
        return Projected(
            self.put_tensor(sums), tensor.dtype, float(sums.norm()) / numel**0.5, sample
        )

    def put(self, part: RecordKind, rank: int, number: int, value: object) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(value)
        write_atomic(self.directory / f"rank{rank}.{part}{number}", buffer.getvalue())

    def get(self, part: RecordKind, rank: int, numbers: Iterable[int]) -> Any:
        """Return the rank's latest record among the steps `numbers`, or None if it has none."""
        for number in sorted(numbers, reverse=True):
            if (path := self.directory / f"rank{rank}.{part}{number}").exists():
                reader = _Unpickler(io.BytesIO(path.read_bytes()))
                reader.folder = self.scratch / "tensors"
                return reader.load()
        return None

    def agree_on(self, name: str, proposal: T) -> T:
        """Return the value that the first rank to get here proposed."""
        write_new(self.directory / name, pickle.dumps(proposal))
        return self.agreed(name)

    def agreed(self, name: str) -> Any:
        path = self.directory / name
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def note_backend(self, name: str) -> None:
        """Record the backend as soon as a compile starts, because the rank may not survive it."""
        (self.directory / f"{safe_stem(name)}.backend").touch()

    def note(self, event: Event) -> None:
        (self.directory / f"{event}.event").touch()

    def events(self) -> frozenset[Event]:
        return frozenset(Event(path.stem) for path in self.directory.glob("*.event"))

    def read(
        self, launches: Sequence[tuple[range, int]], failures: list[Failure], timed_out: bool
    ) -> Recording:
        """Read the whole run back.

        `launches` has the steps and the world size of each launch. A run with a restart has two
        launches.
        """
        steps: list[list[Step]] = []
        ranks: dict[int, RankFacts] = {}
        for numbers, world_size in launches:
            if numbers.start == len(steps) + 1:
                steps += side_by_side([self._steps(rank, numbers) for rank in range(world_size)])
            for rank in range(world_size):
                facts = self.get("facts", rank, numbers) or RankFacts()
                ranks[rank] = _across_restart(ranks[rank], facts) if rank in ranks else facts

        def latest(kind: RecordKind, default: Any) -> list[Any]:
            return [self.get(kind, rank, range(launches[-1][0].stop)) or default for rank in ranks]

        return Recording(
            steps,
            list(ranks.values()),
            failures,
            timed_out,
            backends=sorted(path.stem for path in self.directory.glob("*.backend")),
            events=self.events(),
            inspections=latest("inspection", Inspection()),
            compilations=latest("compilation", Compilation()),
            probes=latest("probes", []),
            checkpoints=latest("checkpoint", None),
            saves=[self.get("saves", rank, [0]) or [] for rank in ranks],
            stalled_at=[self.get("stall", rank, [0]) or "" for rank in ranks],
            compile_sites=latest("sites", CompileSites()),
            times=latest("times", Times()),
            late_variables=self.get("variables", 0, [0]) or {},
            training=[self.get("training", rank, [0]) or Training() for rank in ranks],
            saved_files=[self.get("saved_files", rank, [0]) or [] for rank in ranks],
            snapshots=[self.get("snapshots", rank, [0]) or [] for rank in ranks],
            files_read=[self.get("files_read", rank, [0]) or {} for rank in ranks],
            named_steps=self._named_steps(ranks),
            sample_digests=[self.get("sample_digests", rank, [0]) or [] for rank in ranks],
        )

    def _named_steps(self, ranks: Collection[int]) -> list[list[NamedStep]]:
        steps = ([self.get("named", rank, [number]) for rank in ranks] for number in count(1))
        return list(takewhile(lambda step: step and all(step), steps))

    def _steps(self, rank: int, numbers: range) -> list[Step]:
        steps = list(takewhile(bool, (self.get("step", rank, [number]) for number in numbers)))
        if steps and (ending := self.get("ending", rank, [numbers[len(steps) - 1]])):
            calls = {**steps[-1].calls, **ending.calls}
            steps[-1] = replace(steps[-1], calls=calls, epoch_ends=ending.epoch_ends)
        return steps


def _across_restart(before: RankFacts, after: RankFacts) -> RankFacts:
    """Merge a rank's facts from before and after a restart.

    The rank counts as compiled only as far as it was compiled both times.
    """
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
