"""This module ends a `DataLoader`'s epochs early, so that a check gets to what follows them.

`len(loader)` stays as it is, so a schedule that is computed from it is that of the real job.
"""

import threading
import weakref
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..core import patches
from ..core.recording import Event
from ..core.system.imports import when_imported
from .recorder import Recorder

_VALIDATION_BATCHES = 8


@dataclass
class _Pass:
    """This is one pass over a loader."""

    first_step: int  # The number of steps that had been taken when it began.
    backward_passes: int
    batches: int = 0
    has_ended: bool = False


class Epochs:
    def __init__(self, recorder: Recorder, steps_per_epoch: int) -> None:
        self._recorder, self._steps_per_epoch = recorder, steps_per_epoch
        self._passes = weakref.WeakKeyDictionary[_BaseDataLoaderIter, _Pass]()
        self._training_sets: set[int] = set()  # The ids of the data sets that steps have used.
        self._first_epoch_end: int | None = None
        self._training_thread: int | None = None
        layer = patches.Layer.CHANGE
        patches.around(_BaseDataLoaderIter, "__next__", layer)(self._next)
        patches.around(_BaseDataLoaderIter, "_reset", layer)(self._reset)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            when_imported(f"{package}.loops.training_epoch_loop", self._validate_in_lightning)

    def has_training_loader(self) -> bool:
        return bool(self._training_sets)

    def start_shortening(self, first_epoch_end: int) -> None:
        """From now on, end the epoch that reaches that step, and each later one after a few."""
        self._first_epoch_end, self._training_thread = first_epoch_end, threading.get_ident()

    def _reset(self, reset: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        self._passes.pop(iterator, None)  # Persistent workers keep one iterator for all epochs.
        reset(iterator, *args, **kwargs)

    def _next(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        recorder = self._recorder
        new = _Pass(recorder.iterations, recorder.backward_passes)
        this = self._passes.setdefault(iterator, new)
        steps = recorder.iterations - this.first_step
        # A stream has no epochs, and a script may take its end for an error.
        if not isinstance(iterator._dataset, Sized):
            return fetch(iterator)
        if steps:
            self._training_sets.add(id(iterator._dataset))
        try:
            if self._is_long_enough(this, steps, id(iterator._dataset) in self._training_sets):
                recorder.store.note(Event.EPOCH_SHORTENED)
                raise StopIteration
            this.batches += 1
            return fetch(iterator)
        except StopIteration:
            recorder.epoch_ends += bool(steps) and not this.has_ended
            this.has_ended = True
            raise

    def _is_long_enough(self, this: _Pass, steps: int, is_training_set: bool) -> bool:
        # A thread that prefetches would be stopped at another batch in each run.
        if self._first_epoch_end is None or threading.get_ident() != self._training_thread:
            return False
        if is_training_set:
            is_late_enough = self._recorder.iterations >= self._first_epoch_end
            return is_late_enough and steps >= self._steps_per_epoch
        only_evaluates = this.backward_passes == self._recorder.backward_passes
        return only_evaluates and this.batches >= _VALIDATION_BATCHES

    def _validate_in_lightning(self, module: Any) -> None:
        """Lightning validates only after batch number `len(loader)`, which a short epoch lacks."""

        @patches.around(module._TrainingEpochLoop, "advance", patches.Layer.CHANGE)
        def advance(original: Callable[..., None], loop: Any, fetcher: Any) -> None:
            original(loop, fetcher)
            for iterator, this in list(self._passes.items()):
                steps = self._recorder.iterations - this.first_step
                is_training_set = id(iterator._dataset) in self._training_sets
                if (
                    is_training_set
                    and not this.has_ended
                    and self._is_long_enough(this, steps, True)
                ):
                    loop.trainer.val_check_batch = loop.batch_idx + 1
                    loop.batch_progress.is_last_batch = True
                    self._recorder.store.note(Event.EPOCH_SHORTENED)
                    self._recorder.epoch_ends += 1
                    this.has_ended = fetcher.done = True
