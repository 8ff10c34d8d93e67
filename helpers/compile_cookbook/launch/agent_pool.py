"""The caller's agents. An agent takes seconds to import torch, so idle ones are kept for later."""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from ..core.system import scratch
from ..core.system.interrupts import uninterrupted
from .processes import stop_descendants
from .protocol import python_code

_MOST_IDLE = 6  # Each environment, framework and hash seed needs an agent of its own.


class AgentProcess:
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

    def send(self, launch: Path, *, is_second: bool) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # The wait that follows reports a dead agent.
            line = json.dumps([str(launch), is_second]) + "\n"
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


_idle: list[AgentProcess] = []
_idle_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
@uninterrupted()
def stop_idle_agents() -> None:
    with _idle_lock:
        while _idle:
            _idle.pop().stop()


def acquire(arguments: list[str], environment: dict[str, str]) -> AgentProcess:
    """An agent that started under today's environment, since torch reads much of it at import."""
    with _idle_lock:
        for agent in [
            one for one in _idle if (one.environment, one.arguments) == (environment, arguments)
        ]:
            _idle.remove(agent)
            if agent.process.poll() is None:
                return agent
            agent.stop()
    return AgentProcess(environment, arguments)


def release(agent: AgentProcess) -> None:
    with _idle_lock:
        _idle.append(agent)
        while len(_idle) > _MOST_IDLE:
            _idle.pop(0).stop()
