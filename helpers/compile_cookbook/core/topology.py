"""Which ranks share a batch, and which part of a tensor a rank holds."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .errors import UsageError

Wrapper = Literal["", "DDP", "FSDP", "DTensor", "DeepSpeed", "Megatron"]
Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Topology:
    """Each `tp_size` consecutive ranks share a batch, and divide the model among them."""

    world_size: int
    tp_size: int = 1

    @property
    def data_groups(self) -> list[range]:
        """For each data-parallel rank, the ranks that work on its batch."""
        return [range(r, r + self.tp_size) for r in range(0, self.world_size, self.tp_size)]

    def data_rank(self, rank: int) -> int:
        return rank // self.tp_size

    def tp_rank(self, rank: int) -> int:
        return rank % self.tp_size

    def require_fit(self, heads: int | None) -> None:
        """Refuse a tensor-parallel degree that does not divide the ranks or the attention heads."""
        world, tp = self.world_size, self.tp_size
        if heads and heads % tp:
            name = "world_size" if tp == world else "tp_size"
            raise UsageError(
                f"The model's {heads} attention heads cannot be divided among {tp} tensor-parallel "
                f"ranks. Values of {name} that fit: {_listed(_divisors(heads))}."
            )
        if world % tp:
            fit = [size for size in _divisors(world)[1:] if not heads or heads % size == 0]
            other = f" With world_size={world}, tp_size can be {_listed(fit)}." if fit else ""
            raise UsageError(
                f"world_size={world} does not make a mesh with tp_size={tp}. World sizes that fit: "
                f"{_listed([tp * rows for rows in (1, 2, 3, 4)])}, and so on.{other}"
            )


@dataclass(frozen=True)
class Layout:
    """Where one rank's values lie in a whole tensor.

    Ranks of one stage that hold the same `shard` under the same name are replicas. Among `group`,
    a wrapper guarantees that. Beyond it, they could also be shards that were cut by hand.
    """

    shape: tuple[int, ...]  # Of the whole tensor.
    shard: tuple[tuple[range, ...], ...] = ()  # The indices along each dimension. Empty for all.
    flat: bool = False  # `shard` indexes the flattened tensor, as in FSDP1 and ZeRO.
    wrapper: Wrapper = ""
    group: tuple[int, ...] = ()  # The ranks of the wrapper's process group or device mesh.
    stage: int | None = None  # In a pipeline.

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, ranges)) for ranges in self.shard) or self.shape

    @property
    def local_numel(self) -> int:
        return math.prod(self.local_shape)

    @property
    def scope(self) -> tuple[object, ...]:
        """Tensors of one name are unrelated if this differs. Two DDP groups may hold two models."""
        return self.stage, self.group if self.wrapper == "DDP" and not self.shard else ()

    def blocks(self) -> Iterator[tuple[Slices, Slices]]:
        """Each contiguous block of the shard, as (slices of the whole, slices of the shard)."""
        per_dimension = []
        for ranges in self.shard:
            offsets = itertools.accumulate(map(len, ranges), initial=0)
            pairs = zip(ranges, offsets, strict=False)
            per_dimension.append([(slice(r.start, r.stop), slice(o, o + len(r))) for r, o in pairs])
        for block in itertools.product(*per_dimension):
            yield tuple(whole for whole, _ in block), tuple(local for _, local in block)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
