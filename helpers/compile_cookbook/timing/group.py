"""One variant's ranks. They are new interpreters, and they sleep between their turns.

The agent is not used for them: it polls, and a poller for each variant would be timed too.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from multiprocessing import connection
from pathlib import Path
from typing import Any

import psutil

from ..launch import failures, network
from ..launch import rank as rank_module
from ..launch.processes import stop_descendants
from ..launch.protocol import LaunchDirectory, Request
from ..launch.task import Task
from ..result import Failure
from .turns import CONNECTION, Order


class GroupFailed(Exception):
    pass


class Group:
    def __init__(
        self,
        name: str,
        task: Task,
        scratch: Path,
        ranks: int,
        threads: int,
        timeout: float,
        environment: Mapping[str, str],
    ) -> None:
        self.name, self._timeout = name, timeout
        self._directory = LaunchDirectory(Path(tempfile.mkdtemp(prefix="group-", dir=scratch)))
        self._directory.put("task", task)
        self._store = network.loopback_store()
        request = Request(ranks, self._store.port, timeout, False, threads)
        self._lines, self._processes = [], []
        for rank in range(ranks):
            ours, theirs = connection.Pipe()
            own = request.environment(rank, self._directory.path.name)
            program = [sys.executable, "-P", "-m", rank_module.__name__]
            process = subprocess.Popen(
                [*program, self._directory.path, str(rank)],
                env={**os.environ, **own, **environment, CONNECTION: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            self._lines.append(ours)
            self._processes.append(process)

    def _failure(self) -> Failure | None:
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                return failures.death(self._directory, rank, process.returncode)
        return next(iter(failures.raised(self._directory, len(self._lines))), None)

    def _answer(self, rank: int, deadline: float) -> Any:
        while time.monotonic() < deadline:
            try:
                if self._lines[rank].poll(0.5):
                    return self._lines[rank].recv()
            except (EOFError, ConnectionError):
                time.sleep(0.1)
            if found := self._failure():
                raise GroupFailed(f"{self.name}, {found.who}: {found.summary}\n{found.story}")
        raise GroupFailed(f"{self.name}, rank {rank}: no answer within {self._timeout:g} s")

    def ask(self, order: Order, steps: int = 0) -> list[Any]:
        """Each rank's answer."""
        for line, process in zip(self._lines, self._processes, strict=True):
            if process.poll() is None:
                line.send((order, steps))
        deadline = time.monotonic() + self._timeout
        return [self._answer(rank, deadline) for rank in range(len(self._lines))]

    def stop(self) -> None:
        for process in self._processes:
            stop_descendants(psutil.Process(process.pid))
        for process in self._processes:
            process.kill()
            process.wait()
