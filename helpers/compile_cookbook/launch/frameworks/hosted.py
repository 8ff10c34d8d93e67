"""The process in which a page's `start` function runs a framework's own launcher."""

import os
import secrets
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ...core.settings import Settings
from .. import network
from ..in_rank.worker import Worker
from ..protocol import python_code
from ..task import Task
from . import nodes, ray_usage


@dataclass(frozen=True)
class Launch:
    """What a `start` function receives. It must get the training function run on every rank."""

    settings: Settings  # This check's, with `auto` decided and this stage's `world_size`.
    port: int  # A free one.
    script: str  # For a launcher that takes a file. It calls `worker`, whatever its arguments.
    scratch: Path  # For the launcher's own files. It is removed with the rest.
    _worker: Worker

    def worker(self) -> None:
        """For a launcher that takes a function: call this on every rank."""
        self._worker()

    @property
    def world_size(self) -> int:
        return self.settings.world_size

    def through_ray(self) -> AbstractContextManager[Callable[[], None]]:
        """A `worker` for Ray nodes that do not share this disk. Enter it after `ray.init`."""
        from .through_ray import carried

        return carried(self._worker)

    def on_two_nodes(self, command: Callable[[int, str], Sequence[object]]) -> None:
        """Run `command(node_rank, first_node_address)` on two emulated hosts with no shared
        results folder. The check is `unsupported` where namespaces are not allowed."""
        commands = [command(node, nodes.ADDRESSES[0]) for node in range(2)]
        nodes.run(commands, self._worker.scratch, self.scratch)


def _write_entry_points(worker: Worker) -> Path:
    """A script that calls `worker`, and an interpreter for torchrun that runs it first."""
    directory = worker.directory
    directory.put("worker", worker)
    script = directory.file("worker.py")
    script.write_text(
        python_code(Worker.__module__, f"run_from({str(directory.file('worker'))!r})")
    )
    interpreter = directory.file("python")
    interpreter.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(script)])} "$@"\n')
    interpreter.chmod(0o700)
    os.environ["PYTHON_EXEC"] = str(interpreter)
    return script


def host(start: Task, worker: Worker, settings: Settings) -> bool:
    """Returns whether the launcher's sockets may have been open to other machines."""
    local = settings.ray_address is None
    exposed = local and not network.isolate()  # Before a framework's import can start a thread.
    own, port = worker.directory.launcher, network.free_port()
    script = _write_entry_points(worker)
    os.environ |= {
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": str(worker.threads),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    if local:
        ray_usage.start_api_server_only_for_a_dashboard()
        # Ray's sockets go under this, and a socket's path is limited to about 100 bytes.
        os.environ["RAY_TMPDIR"] = f"/proc/{os.getpid()}/fd/{os.open(own.path, os.O_RDONLY)}"
        # Or Ray makes one, and leaves it in the home directory.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ.setdefault("RAY_worker_niceness", "0")  # Or any other job starves the ranks.
    start.unpack()(Launch(settings, port, str(script), own.path, worker))
    return exposed
