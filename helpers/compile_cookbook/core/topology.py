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
    """A mesh of (pp, dp, cp, tp), as in torchtitan. Ranks with one `dp` index share a batch."""

    world_size: int
    tp_size: int = 1
    pp_size: int = 1
    cp_size: int = 1

    @property
    def dp_size(self) -> int:
        return self.world_size // (self.pp_size * self.cp_size * self.tp_size)

    @property
    def data_groups(self) -> list[list[int]]:
        """For each data-parallel rank, the ranks that work on its batch."""
        ranks = range(self.world_size)
        return [[r for r in ranks if self.data_rank(r) == index] for index in range(self.dp_size)]

    def data_rank(self, rank: int) -> int:
        return rank // (self.cp_size * self.tp_size) % self.dp_size

    def place(self, rank: int) -> tuple[int, int]:
        """Return the rank's pipeline and tensor-parallel indices.

        They decide which part of the model it runs.
        """
        return rank // (self.world_size // self.pp_size), rank % self.tp_size

    def require_fit(
        self,
        heads: int | None,
        *,
        blocks: int | None = None,
        sequence_length: int | None = None,
        experts: int | None = None,
        stages_per_rank: int = 1,
    ) -> None:
        """Raise UsageError if a parallel size does not divide the world size or the model.

        The error lists the sizes that do. An argument that is None is unknown, and is not checked.
        """
        world, tp, pp, cp = self.world_size, self.tp_size, self.pp_size, self.cp_size
        if heads and heads % tp:
            name = "world_size" if tp == world else "tp_size"
            raise UsageError(
                f"The model's {heads} attention heads cannot be divided among {tp} tensor-parallel "
                f"ranks. Values of {name} that fit: {_commas(_divisors(heads))}."
            )
        if heads and heads % (tp * cp):
            raise UsageError(
                f"The all-to-all gives each of cp_size={cp} ranks a share of {heads // tp} "
                f"attention heads. Values of cp_size that fit: {_commas(_divisors(heads // tp))}."
            )
        if blocks and pp * stages_per_rank > blocks:
            fit = list(range(1, blocks // stages_per_rank + 1))
            raise UsageError(
                f"pp_size={pp} makes {pp * stages_per_rank} stages, and the model has {blocks} "
                f"blocks. Values of pp_size that fit: {_commas(fit) or 'none'}."
            )
        if sequence_length and sequence_length % cp:
            below = sequence_length // cp * cp
            raise UsageError(
                f"A sequence of {sequence_length} tokens cannot be divided among cp_size={cp} "
                f"ranks. The nearest values of sequence_length that fit: "
                f"{_commas([size for size in (below, below + cp) if size])}."
            )
        if experts and experts % world:
            counts = [world * each for each in (1, 2, 3, 4) if world * each > 1]
            raise UsageError(
                f"experts={experts} cannot be divided among world_size={world} ranks. World sizes "
                f"that fit: {_commas(_divisors(experts))}. With world_size={world}, experts can be "
                f"{_commas(counts)}, and so on."
            )
        if world % (tp * pp * cp):
            self._raise_mesh_error(heads, blocks and blocks // stages_per_rank)

    def _raise_mesh_error(self, heads: int | None, most_pp: int | None) -> None:
        world, sizes = self.world_size, {"pp": self.pp_size, "cp": self.cp_size, "tp": self.tp_size}
        used = {f"{name}_size": size for name, size in sizes.items() if size > 1}
        fit, other = _divisors(world)[1:], ""
        if "pp_size" in used:
            fit = [size for size in fit if size <= (most_pp or size)]
        else:
            fit = [size for size in fit if not heads or heads % size == 0]
        if fit and len(used) == 1:
            other = f" With world_size={world}, {next(iter(used))} can be {_commas(fit)}."
        worlds = [math.prod(used.values()) * rows for rows in (1, 2, 3, 4)]
        raise UsageError(
            f"world_size={world} does not make a mesh with "
            f"{' and '.join(f'{name}={size}' for name, size in used.items())}. World sizes that "
            f"fit: {_commas(worlds)}, and so on.{other}"
        )


@dataclass(frozen=True)
class Layout:
    """Where one rank's values lie in a whole tensor.

    Ranks of one pipeline stage that hold the same `shard` under the same name are taken to be
    replicas. For the ranks in `group`, a wrapper guarantees that. On other ranks, the tensors could
    also be shards that the script cut by hand.
    """

    shape: tuple[int, ...]  # The shape of the whole tensor.
    # The indices that the rank holds along each dimension. It is empty if the rank holds
    # everything.
    shard: tuple[tuple[range, ...], ...] = ()
    flat: bool = False  # `shard` indexes the flattened tensor, as in FSDP1 and ZeRO.
    wrapper: Wrapper = ""
    group: tuple[int, ...] = ()  # The ranks of the wrapper's process group or device mesh.
    stage: int | None = None  # The pipeline stage, if there is a pipeline.

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, ranges)) for ranges in self.shard) or self.shape

    @property
    def local_numel(self) -> int:
        return math.prod(self.local_shape)

    @property
    def scope(self) -> tuple[object, ...]:
        """A key that tells unrelated tensors of the same name apart.

        For example, two DDP process groups may hold two different models.
        """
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


def _commas(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
