"""Carrying a run's files through Ray's object store, so that its nodes need no shared disk."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from .mirror import Mirror

# The mailbox's process imports this module too, and does not need the worker's code.
if TYPE_CHECKING:
    from ..in_rank.worker import Worker


class _Mailbox:
    """A Ray actor that holds the files on their way between the driver and the workers."""

    def __init__(self) -> None:
        self._for_workers: list[tuple[str, bytes]] = []
        self._for_driver: list[tuple[str, bytes]] = []

    def provide(self, name: str, data: bytes) -> None:
        self._for_workers.append((name, data))

    def provided(self, index: int) -> tuple[str, bytes] | None:
        return self._for_workers[index] if index < len(self._for_workers) else None

    def send(self, name: str, data: bytes) -> None:
        self._for_driver.append((name, data))

    def take(self) -> list[tuple[str, bytes]]:
        taken, self._for_driver = self._for_driver, []
        return taken


@contextmanager
def _repeating(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` a few times a second while the block runs, and once more after it."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(0.25):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        action()


def _work(worker: "Worker", mailbox: Any) -> None:
    """Run `worker` in a local copy of the scratch directory, and send back what it writes."""
    with tempfile.TemporaryDirectory(prefix="worker-", dir=_temporary_root()) as directory:
        mirror, index = Mirror(Path(directory)), 0
        while file := ray.get(mailbox.provided.remote(index)):
            mirror.receive(*file)
            index += 1

        def send() -> None:
            for name, data in mirror.changes():
                ray.get(mailbox.send.remote(name, data))

        with _repeating(send):
            worker.moved(mirror.root)()


def _temporary_root() -> str | None:
    """Return Ray's directory on this node, which is cleaned up even if the worker is killed."""
    root = os.environ.get("RAY_TMPDIR")
    return root if root and os.path.isdir(root) else None


@contextmanager
def carried(worker: "Worker") -> Iterator[Callable[[], None]]:
    """Yield a function for Ray's workers to call, and collect their files during the block."""
    mailbox: Any = ray.remote(num_cpus=0)(_Mailbox).remote()
    mirror = Mirror(worker.scratch)
    for name, data in mirror.changes():
        ray.get(mailbox.provide.remote(name, data))

    def collect() -> None:
        for name, data in ray.get(mailbox.take.remote()):
            mirror.receive(name, data)

    with _repeating(collect):
        yield lambda: _work(worker, mailbox)
