"""Putting the ranks' shards together. Replicas give several copies of one tensor."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ..core.recording import Projected, Table, TensorRecord
from ..core.topology import Layout
from .measure import rms


@dataclass(frozen=True)
class Whole:
    """One copy of a tensor. Copies that compare equal hold the same bits."""

    shards: tuple[TensorRecord, ...] = field(compare=False)
    ranks: tuple[int, ...] = field(compare=False)  # Which rank each shard came from.
    content: tuple[object, ...]

    @property
    def layout(self) -> Layout:
        return self.shards[0].layout

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a gradient that is None."""
        return next((shard.values.dtype for shard in self.shards if shard.values), None)

    @property
    def numel(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def covered(self) -> bool:
        """Whether the shards have as many elements in all as the whole tensor."""
        return sum(shard.layout.local_numel for shard in self.shards) == self.numel

    @property
    def projected(self) -> bool:
        return any(isinstance(shard.values, Projected) for shard in self.shards)

    @cached_property
    def rms(self) -> float:
        return 0.0 if (tensor := self.load()) is None else rms(tensor)

    def load(self) -> Tensor | None:
        """Join the shards into one tensor, or return None for a gradient that is None.

        If only a random projection was kept, this returns a vector that has about the same RMS as
        the tensor, and about the same distances to other tensors.
        """
        if self.dtype is None:
            return None
        if self.projected:
            sums = torch.cat([shard.values.load() for shard in self.shards if shard.values])
            return sums * math.sqrt(sums.numel() / self.numel)
        if not self.layout.shard and (values := self.shards[0].values):
            return values.load().reshape(self.layout.shape)
        whole = torch.zeros(self.layout.shape, dtype=self.dtype, device="cpu")
        for shard in (shard for shard in self.shards if shard.values):
            assert shard.values is not None
            local = shard.values.load().reshape(shard.layout.local_shape)
            for in_whole, in_shard in shard.layout.blocks():
                target = whole.view(-1) if shard.layout.flat else whole
                target[in_whole] = local[in_shard]
        return whole

    def first_rank_past(self, expected: Tensor | None, limit: float) -> int:
        """Return the first rank whose own shard is further than `limit` from `expected`."""
        if self.projected:
            own = self.load()
            if own is None or expected is None or own.shape != expected.shape:
                return self.ranks[0]
            gaps = zip(self.ranks, (own - expected).chunk(len(self.ranks)), strict=False)
            return next((rank for rank, gap in gaps if not rms(gap) <= limit), self.ranks[0])
        if len(self.ranks) > 1 and expected is not None and expected.shape == self.layout.shape:
            own = self.load()
            gap = expected.cpu() - (0 if own is None else own)
            for rank, shard in zip(self.ranks, self.shards, strict=True):
                view = gap.reshape(-1) if shard.layout.flat else gap
                if not all(rms(view[there]) <= limit for there, _ in shard.layout.blocks()):
                    return rank
        return self.ranks[0]


Copies = dict[str, list[Whole]]


def assemble(tables: Sequence[Table]) -> Copies:
    """Join the ranks' shards into whole tensors.

    `tables` has one entry for each rank. Copy N of a tensor is made from the Nth replica of every
    shard.
    """
    holders: dict[tuple[str, object], dict[object, list[int]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for rank, table in enumerate(tables):
        for name, record in table.items():
            layout = record.layout
            if layout.local_numel or not math.prod(layout.shape):  # A flat shard can be empty.
                tensor = layout.scope, layout.shape, bool(layout.shard)
                holders[name, tensor][layout.shard, layout.flat].append(rank)
    found: Copies = {name: [] for table in tables for name in table}
    for (name, _), by_shard in holders.items():
        for index in range(max(map(len, by_shard.values()))):
            ranks = sorted(
                replicas[min(index, len(replicas) - 1)] for replicas in by_shard.values()
            )
            shards = tuple(tables[rank][name] for rank in ranks)
            content = tuple((s.values, s.layout.shape, s.layout.shard) for s in shards)
            found[name].append(Whole(shards, tuple(ranks), content))
    return {name: copies for name, copies in found.items() if copies}


def seen_from(rank: int, copies: Copies) -> dict[str, Whole]:
    """For each name, return the copy that `rank` has a shard of, or else the first copy."""
    return {
        name: next((copy for copy in found if rank in copy.ranks), found[0])
        for name, found in copies.items()
    }
