"""The caller's side of a launch."""

import atexit
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import cloudpickle
import psutil
from torch.distributed import TCPStore

from .paths import portable
from .processes import stop_descendants
from .protocol import LaunchDirectory, Outcome, Request
from .task import Task

# How long past a run's time limit the agent may take: it imports torch before the clock starts.
_AGENT_GRACE = 300.0
_LOG_LIMIT = 10_000_000


class _AgentProcess:
    def __init__(self, environment: dict[str, str], fork: bool) -> None:
        self.environment, self.fork = environment, fork
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the agent
        module, mode = f"{__package__}.agent", "preload" if fork else "plain"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(os.getpid()), mode],
            stdin=subprocess.PIPE,
            stdout=self.log,
            stderr=self.log,
            env=environment,
            start_new_session=True,  # Out of reach of a SIGKILL to the kernel's process group.
        )

    def send(self, scratch: Path, launch: Path) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # The wait that follows reports a dead agent.
            line = json.dumps([str(scratch), str(launch)]) + "\n"
            os.write(self.process.stdin.fileno(), line.encode())

    def last_words(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")[-2000:]

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                agent = psutil.Process(self.process.pid)
                agent.suspend()  # So that it starts nothing new.
                stop_descendants(agent)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.log.close()


_idle: list[_AgentProcess] = []
_idle_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def stop_idle_agents() -> None:
    with _idle_lock:
        while _idle:
            _idle.pop().stop()


def _acquire(fork: bool, use_gpus: bool) -> _AgentProcess:
    """An agent that started under today's environment, since torch reads much of it at import."""
    environment = {name: v for name, v in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    environment |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    if not use_gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with _idle_lock:
        while _idle:
            agent = _idle.pop()
            same = (agent.environment, agent.fork) == (environment, fork)
            if same and agent.process.poll() is None:
                return agent
            agent.stop()
    return _AgentProcess(environment, fork)


def _loopback_store() -> TCPStore:
    """A store on a port of its own. Left to itself, TCPStore listens on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _read_log(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        skipped = file.seek(max(0, path.stat().st_size - _LOG_LIMIT))
        notice = f"[the first {skipped} bytes are left out]\n" if skipped else ""
        return notice + file.read().decode(errors="replace")


class Launcher:
    """Launches that share one scratch directory, which is removed on leaving the `with` block.

    CPU ranks are forked from an agent that has imported torch and done nothing else. With
    `use_gpus` or `new_interpreters`, each rank is a new Python process instead.
    """

    def __init__(self, *, use_gpus: bool = False, new_interpreters: bool = False) -> None:
        self._fork = sys.platform == "linux" and not (use_gpus or new_interpreters)
        self._use_gpus = use_gpus

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="compile-cookbook-"))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def run(
        self,
        function: Callable[[], object],
        world_size: int,
        *,
        timeout: float,
        threads: int = 1,
        on_status: Callable[[str], None] = lambda text: None,
    ) -> Outcome:
        """Call `function()` on `world_size` new ranks, in the environment that torchrun sets."""
        directory = LaunchDirectory(Path(tempfile.mkdtemp(prefix="launch-", dir=self.scratch)))
        directory.put("task", Task.of(function))
        store = _loopback_store()
        directory.put("request", Request(world_size, store.port, timeout, self._fork, threads))
        agent = _acquire(self._fork, self._use_gpus)
        try:
            agent.send(self.scratch, directory.path)
            deadline = time.monotonic() + timeout + _AGENT_GRACE
            while not directory.has("outcome"):
                if agent.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"The process that starts the ranks stopped working (exit status "
                        f"{agent.process.returncode}).\n{agent.last_words()}"
                    )
                on_status(directory.text("status", 0) or "starting")
                time.sleep(0.02)
        except BaseException:
            agent.stop()
            raise
        finally:
            del store
        with _idle_lock:
            _idle.append(agent)
        return self._collect(directory, world_size)

    def _collect(self, directory: LaunchDirectory, world_size: int) -> Outcome:
        outcome: Outcome = directory.get("outcome")
        ranks = range(world_size)
        outcome.logs = [_read_log(directory.file("log", rank)) for rank in ranks]
        outcome.failures = [
            replace(failure, summary=portable(failure.summary), story=portable(failure.story))
            for failure in outcome.failures
        ]
        if not outcome.failures:
            outcome.values = [cloudpickle.loads(directory.get("value", rank)) for rank in ranks]
        return outcome
