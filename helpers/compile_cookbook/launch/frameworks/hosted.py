"""The process in which a recipe's `start` function runs a framework's own launcher."""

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
    """The argument of a `start` function, which must make every rank run `worker` or `script`."""

    # These are the check's settings, with each `auto` replaced and the `world_size` of this stage.
    settings: Settings
    port: int  # A free port for the launcher to use.
    # Give this to a launcher that takes a file. It calls `worker`, and ignores its arguments.
    script: str
    scratch: Path  # The launcher can keep its files here. They are removed after the check.
    _worker: Worker

    def worker(self) -> None:
        """Run the training function. Give this to a launcher that calls a function on each rank."""
        self._worker()

    @property
    def world_size(self) -> int:
        return self.settings.world_size

    def through_ray(self) -> AbstractContextManager[Callable[[], None]]:
        """Provide a `worker` for Ray nodes that do not share this disk.

        Enter the context manager after `ray.init`.
        """
        from .through_ray import carried

        return carried(self._worker)

    def on_two_nodes(self, command: Callable[[int, str], Sequence[object]]) -> None:
        """Run `command(node_rank, first_node_address)` on each of two emulated hosts.

        The hosts do not share a results folder. If this machine does not allow namespaces, the
        verdict of the check is `unsupported`.
        """
        commands = [command(node, nodes.ADDRESSES[0]) for node in range(2)]
        nodes.run(commands, self._worker.scratch, self.scratch)


def _write_entry_points(worker: Worker) -> Path:
    """Write a script that calls `worker`, and return its path.

    torchrun starts its ranks with the interpreter in PYTHON_EXEC. That is set to a wrapper which
    runs this script in place of the one that torchrun was given.
    """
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
    """Call the recipe's `start` function, which runs the framework's launcher.

    Returns whether the launcher's sockets may have been open to other machines.
    """
    local = settings.ray_address is None
    # This must come before a framework is imported, because that can start a thread, and a process
    # with threads cannot enter a new user namespace.
    exposed = local and not network.isolate()
    launcher_path, port = worker.directory.launcher.path, network.free_port()
    script = _write_entry_points(worker)
    os.environ |= {
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": str(worker.threads),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    if local:
        ray_usage.start_api_server_only_for_a_dashboard()
        # Ray creates its sockets in RAY_TMPDIR, and a socket's path is limited to about 100 bytes.
        # A path through /proc is short however deep the directory is.
        descriptor = os.open(launcher_path, os.O_RDONLY)
        os.environ["RAY_TMPDIR"] = f"/proc/{os.getpid()}/fd/{descriptor}"
        # Without a token, Ray would create one and leave it in the home directory.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        # By default Ray lowers its workers' priority, so that any other job could starve the ranks.
        os.environ.setdefault("RAY_worker_niceness", "0")
    start.unpack()(Launch(settings, port, str(script), launcher_path, worker))
    return exposed
