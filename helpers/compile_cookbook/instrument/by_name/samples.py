"""This module records the samples of a script's batches, and deals them out in another way.

A loader's workers hand over their samples without joining them. The rank then calls the script's
own `collate_fn`, so that a batch of other samples gets the padding that it needs.
"""

import hashlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from ...core.store import Store, raw_bytes
from ...core.training import Rounds
from ...launch.in_rank.worker import own_rank
from ..passes import Pass, Passes
from .dealing import BATCHES_PER_PASS, Dealing


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    raw = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
    values = raw.view(dtype).reshape(shape) if data else torch.empty(shape, dtype=dtype)
    return values if device == "cpu" else values.to(device)


class _Pickler(cloudpickle.Pickler):
    """It stores only a tensor's own elements, so that equal samples give equal bytes."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided:
            arguments = bytes(raw_bytes(value)), value.dtype, tuple(value.shape), value.device.type
            return _tensor, arguments
        return super().reducer_override(value)


def _frozen(sample: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(sample)
    return buffer.getvalue()


@dataclass(frozen=True)
class _Samples:
    frozen: list[bytes]


def _hand_over(collate: Callable[[Any], Any], samples: Any) -> Any:
    """A dataset's `__getitems__` may have joined the samples already."""
    return _Samples(list(map(_frozen, samples))) if type(samples) is list else collate(samples)


class Samples:
    def __init__(
        self, store: Store, passes: Passes, rounds: Rounds, dealing: Dealing | None
    ) -> None:
        self._store, self._rounds, self._dealing = store, rounds, dealing
        self._collates: dict[int, Callable[[Any], Any]] = {}
        self._digests: list[list[tuple[str, ...]]] = [[] for _ in rounds.strides]
        # Each of these is called with the size of a training batch, before it is collated.
        self.on_batch: list[Callable[[int], None]] = []
        passes.on_begin.append(self._begin)
        passes.on_batch.append(self._batch)

    def _slot(self, this: Pass) -> int | None:
        numbers = self._rounds.passes[own_rank()]
        return numbers.index(this.number) if this.number in numbers else None

    def _begin(self, this: Pass, iterator: Any) -> None:
        collate = iterator._collate_fn
        if isinstance(collate, partial) and collate.func is _hand_over:  # The workers persist.
            self._collates[this.number] = collate.args[0]
        elif self._slot(this) is not None:
            self._collates[this.number] = collate
            iterator._collate_fn = partial(_hand_over, collate)

    def _batch(self, this: Pass, batch: Any) -> Any:
        if not isinstance(batch, _Samples):
            return batch
        frozen, slot = batch.frozen, self._slot(this)
        if slot is not None and self._dealing:
            frozen = self._dealing.samples(self._rounds, slot, this.batches) or frozen
        elif slot is not None and this.batches < self._rounds.count * self._rounds.strides[slot]:
            self._store.put("samples", own_rank(), slot * BATCHES_PER_PASS + this.batches, frozen)
            self._digests[slot].append(tuple(hashlib.sha256(one).hexdigest() for one in frozen))
            self._store.put("sample_digests", own_rank(), 0, self._digests)
        for listener in self.on_batch:
            listener(len(frozen))
        return self._collates[this.number](list(map(pickle.loads, frozen)))
