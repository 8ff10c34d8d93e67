"""This module numbers a rank's passes over its `DataLoader`s, and counts their batches."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..core import patches, torch_private


@dataclass
class Pass:
    number: int
    batches: int = 0  # How many it has given so far.


class Passes:
    def __init__(self) -> None:
        self.all: list[Pass] = []
        # Each of these is called with a new pass and its iterator, before any worker starts.
        self.on_begin: list[Callable[[Pass, Any], None]] = []
        # Each of these is called with a pass and its next batch, and returns the batch to use.
        self.on_batch: list[Callable[[Pass, Any], Any]] = []
        self._thread = threading.local()  # A script may prefetch in a thread of its own.
        self._current = weakref.WeakKeyDictionary[_BaseDataLoaderIter, Pass]()
        hooks = {"__init__": self._init, "_reset": self._reset, "__next__": self._next}
        for name, hook in hooks.items():
            patches.around(_BaseDataLoaderIter, name, patches.Layer.OBSERVER)(hook)
            torch_private.untraced(hook)

    @property
    def is_fetching(self) -> bool:
        return getattr(self._thread, "is_fetching", False)

    def of(self, iterator: _BaseDataLoaderIter) -> Pass | None:
        return self._current.get(iterator)

    def _begin(self, iterator: _BaseDataLoaderIter) -> None:
        self._current[iterator] = new = Pass(len(self.all))
        self.all.append(new)
        for listener in self.on_begin:
            listener(new, iterator)

    def _fetching(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        was_fetching, self._thread.is_fetching = self.is_fetching, True
        try:
            return function(*args, **kwargs)
        finally:
            self._thread.is_fetching = was_fetching

    def _init(self, init: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        self._fetching(init, iterator, *args, **kwargs)
        self._begin(iterator)

    def _reset(self, reset: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        """Persistent workers keep one iterator for all epochs."""
        self._fetching(reset, iterator, *args, **kwargs)
        if (this := self.of(iterator)) and this.batches:
            self._begin(iterator)

    def _next(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        batch = self._fetching(fetch, iterator)
        if this := self.of(iterator):
            for listener in self.on_batch:
                batch = listener(this, batch)
            this.batches += 1
        return batch
