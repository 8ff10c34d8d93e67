"""One variant's ranks. They are new interpreters, and they sleep between their turns."""

import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..launch.client import Launcher
from ..launch.task import Task
from .turns import Instruction, open_pipes

_POLL_SECONDS = 1.0  # Every variant's agent watches its ranks, and that would be timed too.
_LIFETIME = 1e7  # The referee's own launch has the time limit.


class GroupFailed(Exception):
    pass


def _take_turns(task: Task, folder: Path) -> None:
    task.unpack()(folder)


class Group:
    def __init__(
        self,
        name: str,
        task: Task,
        launcher: Launcher,
        *,
        ranks: int,
        threads: int,
        timeout: float,
        variables: Mapping[str, str],
    ) -> None:
        self.name, self._timeout = name, timeout
        folder = Path(tempfile.mkdtemp(prefix="group-", dir=launcher.scratch))
        self._pipes = [open_pipes(folder, rank) for rank in range(ranks)]
        self.running = launcher.start(
            partial(_take_turns, task, folder),
            ranks,
            timeout=_LIFETIME,
            threads=threads,
            variables=variables,
            poll_seconds=_POLL_SECONDS,
        )

    def _answer(self, rank: int, deadline: float) -> Any:
        while time.monotonic() < deadline:
            if (answers := self._pipes[rank][1]).poll(_POLL_SECONDS):
                return answers.recv()
            if outcome := self.running.poll():
                found = outcome.failures[0]
                raise GroupFailed(f"{self.name}, {found.who}: {found.summary}\n{found.story}")
        raise GroupFailed(f"{self.name}, rank {rank}: no answer within {self._timeout:g} s")

    def ask(self, order: Instruction, steps: int = 0) -> list[Any]:
        """Each rank's answer."""
        for orders, _ in self._pipes:
            orders.send((order, steps))
        deadline = time.monotonic() + self._timeout
        return [self._answer(rank, deadline) for rank in range(len(self._pipes))]
