"""The caller's side of a launch."""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import cloudpickle
import psutil

from ..core import scratch
from ..core.interrupts import uninterrupted
from ..core.paths import portable, users_line
from ..core.results import Failure
from ..core.settings import Settings
from ..sandbox.layer import Layer
from . import network
from .environment import first_gpus, for_ranks
from .hosted import Launch, host
from .processes import stop_descendants
from .protocol import Command, LaunchDirectory, Outcome, Request, python_code
from .task import Task
from .worker import Worker

# How long past a run's time limit the agent may take: it imports torch before the clock starts.
_AGENT_GRACE = 300.0
_LOG_LIMIT = 10_000_000
_MOST_IDLE = 3  # Agents, each for another environment or another framework.


class _AgentProcess:
    def __init__(self, environment: dict[str, str], arguments: list[str]) -> None:
        self.environment, self.arguments = environment, arguments
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the agent
        client = str(os.getpid()), scratch.owner()
        self.process = subprocess.Popen(
            [sys.executable, "-Pc", python_code(f"{__package__}.agent"), *client, *arguments],
            stdin=subprocess.PIPE,
            stdout=self.log,
            stderr=self.log,
            env=environment,
            start_new_session=True,  # Out of reach of a SIGKILL to the kernel's process group.
        )

    def send(self, launch: Path) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # The wait that follows reports a dead agent.
            line = json.dumps(str(launch)) + "\n"
            os.write(self.process.stdin.fileno(), line.encode())

    def last_words(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")[-2000:]

    @uninterrupted()
    def stop(self) -> None:
        """The agent keeps running until the end, so it cleans up if this process is killed."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                stop_descendants(psutil.Process(self.process.pid))
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.log.close()


_idle: list[_AgentProcess] = []
_idle_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
@uninterrupted()
def stop_idle_agents() -> None:
    with _idle_lock:
        while _idle:
            _idle.pop().stop()


def _acquire(arguments: list[str], environment: dict[str, str]) -> _AgentProcess:
    """An agent that started under today's environment, since torch reads much of it at import."""
    with _idle_lock:
        for agent in [
            one for one in _idle if (one.environment, one.arguments) == (environment, arguments)
        ]:
            _idle.remove(agent)
            if agent.process.poll() is None:
                return agent
            agent.stop()
    return _AgentProcess(environment, arguments)


def _release(agent: _AgentProcess) -> None:
    with _idle_lock:
        _idle.append(agent)
        while len(_idle) > _MOST_IDLE:
            _idle.pop(0).stop()


def _read_log(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        skipped = file.seek(max(0, path.stat().st_size - _LOG_LIMIT))
        notice = f"[the first {skipped} bytes are left out]\n" if skipped else ""
        return notice + file.read().decode(errors="replace")


def _portable(failure: Failure) -> Failure:
    where = users_line(failure.story, innermost_first=not failure.exception)
    summary, story = portable(failure.summary), portable(failure.story)
    return replace(failure, summary=summary, story=story, where=where)


class Running:
    """A launch that an agent has been given."""

    def __init__(
        self,
        agent: _AgentProcess,
        directory: LaunchDirectory,
        request: Request,
        store: object = None,
    ) -> None:
        self._store = store  # The ranks' rendezvous, which lives as long as this object.
        self._agent, self._directory, self._request = agent, directory, request
        self._deadline = time.monotonic() + request.timeout + _AGENT_GRACE
        directory.put("request", request)
        agent.send(directory.path)

    def stop(self) -> None:
        self._agent.stop()

    def poll(self) -> Outcome | None:
        """How the launch ended, or None while it runs."""
        directory, ranks = self._directory, range(self._request.world_size)
        if not directory.has("outcome"):
            if self._agent.process.poll() is None and time.monotonic() < self._deadline:
                return None
            raise RuntimeError(
                f"The process that starts the ranks stopped working (exit status "
                f"{self._agent.process.returncode}).\n{self._agent.last_words()}"
            )
        outcome: Outcome = directory.get("outcome")
        if self._request.command:
            ranks = range(outcome.world_size)
            outcome.launcher_log = _read_log(directory.launcher.file("log", 0))
        outcome.logs = [_read_log(directory.file("log", rank)) for rank in ranks]
        outcome.failures = [_portable(failure) for failure in outcome.failures]
        if not (outcome.failures or directory.has("stop")):
            outcome.values = [cloudpickle.loads(directory.get("value", rank)) for rank in ranks]
        return outcome

    def wait(self, on_status: Callable[[str], None]) -> Outcome:
        try:
            while not (outcome := self.poll()):
                on_status(self._directory.text("status", 0) or "starting")
                time.sleep(0.02)
        except BaseException:
            self.stop()
            raise
        _release(self._agent)
        return outcome


class Launcher:
    """Launches that share one scratch directory, which is removed on leaving the `with` block.

    CPU ranks are forked from an agent that has imported torch and the modules in `preload`, and
    done nothing else. With `use_gpus` or `new_interpreters`, each rank is a new Python process.
    `remote` is for ranks on an existing Ray cluster. `within` holds the scratch directory.
    `library` is the sandbox's, which the agent must have loaded to run anything in a `Layer`.
    """

    def __init__(
        self,
        *,
        use_gpus: bool = False,
        new_interpreters: bool = False,
        preload: Sequence[str] = (),
        remote: bool = False,
        within: Path | None = None,
        library: Path | None = None,
    ) -> None:
        self._within, self._library = within, library
        self._fork = sys.platform == "linux" and not (use_gpus or new_interpreters)
        self._use_gpus, self._remote = use_gpus, remote
        self._agent_arguments = ["preload", *preload] if self._fork else ["plain"]

    def __enter__(self) -> Self:
        self.scratch = scratch.make(self._within)
        return self

    @uninterrupted()
    def __exit__(self, *_: object) -> None:
        scratch.remove_with_memory(self.scratch)

    def start(
        self,
        function: Callable[[], object],
        world_size: int,
        *,
        timeout: float,
        threads: int = 1,
        directory: LaunchDirectory | None = None,
        **options: Any,
    ) -> Running:
        """Call `function()` on `world_size` new ranks, in the environment that torchrun sets.

        `options` are further fields of the `Request`.
        """
        directory, store = self._directory(function, directory), network.loopback_store()
        request = Request(world_size, store.port, timeout, self._fork, threads, **options)
        return Running(self._agent(), directory, request, store)

    def run(
        self,
        function: Callable[[], object],
        world_size: int,
        *,
        on_status: Callable[[str], None] = lambda text: None,
        **options: Any,
    ) -> Outcome:
        """`start`, and wait for the outcome."""
        return self.start(function, world_size, **options).wait(on_status)

    def run_command(
        self,
        command: Command,
        directory: LaunchDirectory,
        *,
        deadline: float,
        on_status: Callable[[str], None],
        layer: Layer,
    ) -> Outcome:
        """Its ranks must find their own way to `directory`."""
        timeout = deadline - time.time()
        request = Request(0, 0, timeout, False, 1, deadline=deadline, command=command, layer=layer)
        return Running(self._agent(), directory, request).wait(on_status)

    def run_hosted(
        self,
        start: Callable[[Launch], object],
        function: Callable[[Path], object],
        settings: Settings,
        *,
        timeout: float,
        threads: int,
        on_status: Callable[[str], None],
    ) -> Outcome:
        """Call `start` in a new process, for a framework to call `function(scratch)` on its ranks.

        Without a `ray_address` it is cut off from the network, where the machine allows that.
        """
        directory, deadline = self._directory(function), time.time() + timeout
        worker = Worker(self.scratch, directory.path.name, deadline, threads)
        own = directory.launcher
        own.path.mkdir()
        own.put("task", Task.of(partial(host, Task.of(start), worker, settings)))
        request = Request(
            settings.world_size, 0, timeout, self._fork, threads, hosted=True, deadline=deadline
        )
        if self._use_gpus and not self._remote:
            # A framework takes every GPU that it sees: one rank of Trainer would use DataParallel.
            visible = {"CUDA_VISIBLE_DEVICES": first_gpus(settings.world_size)}
            request = replace(request, variables=visible)
        outcome = Running(self._agent(), directory, request).wait(on_status)
        outcome.launcher_log = _read_log(own.file("log", 0))
        outcome.exposed = own.has("value", 0) and cloudpickle.loads(own.get("value", 0))
        return outcome

    def new_directory(self) -> LaunchDirectory:
        return LaunchDirectory(Path(tempfile.mkdtemp(prefix="launch-", dir=self.scratch)))

    def _directory(
        self, function: Callable[..., object], directory: LaunchDirectory | None = None
    ) -> LaunchDirectory:
        directory = directory or self.new_directory()
        directory.put("task", Task.of(function))
        return directory

    def _agent(self) -> _AgentProcess:
        environment = for_ranks(use_gpus=self._use_gpus, remote=self._remote)
        if self._library:
            libraries = [environment.get("LD_PRELOAD"), str(self._library)]
            environment["LD_PRELOAD"] = ":".join(filter(None, libraries))
        return _acquire(self._agent_arguments, environment)
