"""A group is the ranks of one variant. Each is a new interpreter that sleeps between its turns."""

import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..launch.client import Launcher
from ..launch.task import Task
from .turns import Instruction, open_pipes

# Each variant's agent polls its ranks. Frequent polling would slow the steps that are being timed.
_POLL_SECONDS = 1.0
_LIFETIME = 1e7  # A group needs no real time limit, because the referee's process has one.


class GroupFailed(Exception):
    """A rank of the group failed, or did not answer in time."""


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
                failure = outcome.failures[0]
                raise GroupFailed(f"{self.name}, {failure.who}: {failure.summary}\n{failure.story}")
        raise GroupFailed(f"{self.name}, rank {rank}: no answer within {self._timeout:g} s")

    def ask(self, instruction: Instruction, steps: int = 0) -> list[Any]:
        """Send the instruction to every rank, and return the answer of each."""
        for instructions, _ in self._pipes:
            instructions.send((instruction, steps))
        deadline = time.monotonic() + self._timeout
        return [self._answer(rank, deadline) for rank in range(len(self._pipes))]
