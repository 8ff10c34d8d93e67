"""This module describes each pass over a `DataLoader`: its order, and its workers' batches."""

import hashlib
import pickle
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...core import patches
from ...core.system.paths import current_line
from ...core.training import LoaderPass, WorkerDraw
from ...launch.in_rank.worker import own_rank
from ..inspection.digest import digest
from ..model.models import live
from ..passes import Pass, Passes
from ..recorder import Recorder

_INDICES = 16
_MOST_PASSES = 200
_MOST_WORKERS = 1000
_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def _shuffles(sampler: Any) -> bool:
    """Return whether a sampler, or one that it wraps, is meant to give a new order each epoch."""
    chain = [sampler]
    while len(chain) < 8 and (inner := _inner_sampler(chain[-1])) is not None:
        chain.append(inner)
    if any(getattr(one, "shuffle", None) is False for one in chain):
        return False
    return isinstance(chain[-1], _RANDOM_SAMPLERS) or hasattr(chain[-1], "set_epoch")


def _inner_sampler(sampler: Any) -> Any:
    found = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
    return next((one for one in found if one is not None), None)


def _generators(dataset: Any) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield a description of each random number generator, and a function that gives its state."""
    yield "torch's global generator", lambda: torch.get_rng_state().numpy()
    yield "NumPy's global generator", np.random.get_state
    yield "Python's global generator", random.getstate
    kinds: Any = random.Random, np.random.Generator, np.random.RandomState
    holders: list[Any] = [dataset, *live(data.Dataset)]
    held = (value for one in holders for value in getattr(one, "__dict__", {}).values())
    for one in {id(one): one for one in (*held, *live(kinds))}.values():
        if isinstance(one, torch.Generator):
            yield "a torch.Generator", lambda one=one: one.get_state().numpy()  # type: ignore[misc]
        elif isinstance(one, np.random.Generator):
            yield "a NumPy Generator", lambda one=one: one.bit_generator.state  # type: ignore[misc]
        elif isinstance(one, np.random.RandomState):
            yield "a NumPy RandomState", one.get_state
        elif type(one) is random.Random:
            yield "a random.Random", one.getstate


class LoaderWatcher:
    def __init__(self, recorder: Recorder, passes: Passes) -> None:
        self._recorder, self._passes = recorder, passes
        self._seen: dict[int, LoaderPass] = {}
        self._datasets: dict[int, int] = {}  # This maps a dataset's id to its first pass.
        self._shuffled: set[int] = set()
        self._streams: set[int] = set()
        self._first_steps: dict[int, int] = {}
        self._has_watched_a_batch = False  # Only a worker, which is a fork, ever sets this.
        passes.on_begin.append(self._begin)
        passes.on_batch.append(self._batch)
        layer = patches.Layer.OBSERVER
        patches.around(_BaseDataLoaderIter, "_next_index", layer)(self._next_index)
        for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            patches.around(kind, "fetch", layer)(self._fetch)

    def _begin(self, this: Pass, iterator: Any) -> None:
        if this.number >= _MOST_PASSES:
            return
        key, length = id(iterator._dataset), 0
        with suppress(TypeError):  # A list cannot be referred to weakly.
            weakref.finalize(iterator._dataset, self._datasets.pop, key, None)
        if type(iterator._index_sampler) is data.BatchSampler:
            with suppress(TypeError):  # A stream has no length.
                length = len(iterator._index_sampler)
        self._seen[this.number] = LoaderPass(
            dataset=self._datasets.setdefault(key, this.number),
            length=length,
            where=current_line(),
            fetched=(0,) * len(self._recorder.losses),
            is_batched=iterator._auto_collation,
            workers=iterator._num_workers,
        )
        if _shuffles(iterator._index_sampler):
            self._shuffled.add(this.number)
        if isinstance(iterator._dataset, data.IterableDataset):
            self._streams.add(this.number)

    def _change(self, number: int, **fields: Any) -> None:
        self._seen[number] = replace(self._seen[number], **fields)

    def _next_index(self, original: Callable[..., Any], iterator: Any) -> Any:
        index, this = original(iterator), self._passes.of(iterator)
        if this and this.number in self._shuffled:
            known = self._seen[this.number].shuffled_indices
            new = index[:_INDICES] if isinstance(index, list) else [index]
            if len(known) < _INDICES and all(isinstance(one, Integral) for one in new):
                self._change(this.number, shuffled_indices=(*known, *map(int, new))[:_INDICES])
        return index

    def _batch(self, this: Pass, batch: Any) -> Any:
        if (seen := self._seen.get(this.number)) is None:
            return batch
        steps = len(self._recorder.losses)
        if steps > self._first_steps.setdefault(this.number, steps):
            self._change(this.number, trains=True)
        if this.number in self._streams and seen.workers > 1 and this.batches < 4 * seen.workers:
            leaves = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
            digests = (digest(one) if torch.is_tensor(one) else repr(one) for one in leaves)
            joined = hashlib.sha256(repr(list(digests)).encode()).hexdigest()
            self._change(this.number, first_batches=(*seen.first_batches, joined))
        return batch

    def _fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        """In a worker, record which generators its first batch drew from."""
        worker = data.get_worker_info()
        if worker is None or self._has_watched_a_batch or not self._passes.all:
            return original(fetcher, indices)
        self._has_watched_a_batch, number = True, self._passes.all[-1].number
        generators = list(_generators(fetcher.dataset))
        before = [pickle.dumps(state()) for _, state in generators]
        batch, draws = original(fetcher, indices), []
        for (name, state), old in zip(generators, before, strict=True):
            if (new := pickle.dumps(state())) != old:
                draws.append(WorkerDraw(worker.id, name, hashlib.sha256(old + new).hexdigest()))
        self._recorder.store.put("worker", own_rank(), number * _MOST_WORKERS + worker.id, draws)
        return batch

    def end_step(self) -> tuple[LoaderPass, ...]:
        for number, seen in list(self._seen.items()):
            batches = self._passes.all[number].batches
            if seen.workers and (not seen.fetched or seen.fetched[-1] != batches):
                files = range(number * _MOST_WORKERS, number * _MOST_WORKERS + seen.workers)
                found = (self._recorder.store.get("worker", own_rank(), [one]) for one in files)
                self._change(number, draws=tuple(draw for one in found for draw in one or ()))
            self._change(number, fetched=(*seen.fetched, batches))
        return tuple(self._seen.values())
