"""This module gives a rank the weights and gradients of a run that is sharded in another way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...core.by_name import KeptStep
from ...core.recording import Table
from ...core.store import Store
from ...core.topology import Layout

if TYPE_CHECKING:  # The process that plans the runs should not wait for the recorder to load.
    from ..recorder import OpenStep

Located = Mapping[str, tuple[Tensor, Layout]]
_CLOSE = 0.1


def _blocks(whole: Tensor, layout: Layout) -> list[tuple[Tensor, tuple[slice, ...]]]:
    """Return views of the whole tensor, each with the part of the shard that it corresponds to."""
    if not layout.shard:
        return [(whole, ())]
    view = whole.view(-1) if layout.flat else whole
    return [(view[in_whole], in_shard) for in_whole, in_shard in layout.blocks()]


def cut(tables: Sequence[Table], name: str, layout: Layout) -> Tensor | None:
    """Join the other run's shards, and return the part that `layout` describes.

    Replicas that differ are averaged, as an optimizer that reduces its gradients would do.
    """
    records = [table[name] for table in tables if name in table]
    if not records or any(record.layout.shape != layout.shape for record in records):
        return None
    replicas: dict[object, list[Tensor]] = {}
    layouts: dict[object, Layout] = {}
    for record in records:
        assert record.values is not None
        key: object = record.layout.shard, record.layout.flat
        layouts[key] = record.layout
        replicas.setdefault(key, []).append(record.values.load())
    whole = torch.zeros(layout.shape, dtype=next(iter(replicas.values()))[0].dtype, device="cpu")
    for key, (first, *others) in replicas.items():
        are_equal = all(torch.equal(first, other) for other in others)
        shard = first if are_equal else torch.stack([first, *others]).mean(0)
        for view, in_shard in _blocks(whole, layouts[key]):
            view.copy_(shard.reshape(layouts[key].local_shape)[in_shard])
    own = whole.new_empty(layout.local_shape)
    for view, in_shard in _blocks(whole, layout):
        own[in_shard] = view
    return own


def _gap(tables: Sequence[Table], tensors: Located) -> float:
    """Return how far this rank's tensors are from the other run's, relative to their size."""
    gap = size = 0.0
    for name, (values, layout) in tensors.items():
        if (theirs := cut(tables, name, layout)) is not None:
            own = values.to_dense().to("cpu", torch.float64).view(theirs.shape)
            gap += float((own - theirs).square().sum())
            size += float(theirs.double().square().sum())
    return (gap / size) ** 0.5 if size else gap


@dataclass(frozen=True)
class OtherRun:
    store: Store
    world_size: int

    def _kept(self, number: int) -> list[KeptStep]:
        found = [self.store.get("kept", rank, [number]) for rank in range(self.world_size)]
        return found if all(found) else []

    def give_gradients(
        self, number: int, step: OpenStep, gradients: Located, weights: Located
    ) -> bool:
        """Replace the gradients, so that Adam cannot turn a rounding error into a full update.

        A gradient that is far from the other run's is kept, so that replicas which nothing
        synchronises still drift apart. That says nothing if the weights were not yet equal.
        """
        if not (kept := self._kept(number)):
            return False
        tables = [one.gradients for one in kept]
        if _gap(tables, gradients) > _CLOSE and _gap([one.before for one in kept], weights) < 1e-5:
            return False
        for name, (values, layout) in gradients.items():
            if not values.is_sparse and (theirs := cut(tables, name, layout)) is not None:
                step.updated[name].after_gradient_write(values.copy_(theirs.view(values.shape)))
        return True

    def give_weights(self, number: int, step: OpenStep, buffers: Located) -> bool:
        tables = [one.after for one in self._kept(number)]
        for name, local in step.parameters.items():
            if (theirs := cut(tables, name, local.layout)) is not None:
                local.weight.copy_(theirs.view(local.weight.shape))
                local.after_write()
        for name, (buffer, layout) in buffers.items():
            if (theirs := cut(tables, name, layout)) is not None:
                buffer.copy_(theirs)
        return bool(tables)
