"""A pool of agent processes. An agent takes seconds to import torch, so idle ones are reused."""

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

_MAX_IDLE = 6  # Each environment, framework and hash seed needs an agent of its own.


class AgentProcess:
    def __init__(self, environment: dict[str, str], arguments: list[str]) -> None:
        self.environment, self.arguments = environment, arguments
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - `stop` closes it.
        client = str(os.getpid()), scratch.owner()
        self.process = subprocess.Popen(
            [sys.executable, "-Pc", python_code(f"{__package__}.agent"), *client, *arguments],
            stdin=subprocess.PIPE,
            stdout=self.log,
            stderr=self.log,
            env=environment,
            # The agent must survive a SIGKILL to the process group of a notebook's kernel.
            start_new_session=True,
        )

    def send(self, launch: Path, *, is_second: bool) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # If the agent has died, `Running.poll` reports that.
            line = json.dumps([str(launch), is_second]) + "\n"
            os.write(self.process.stdin.fileno(), line.encode())

    def last_words(self) -> str:
        """Return the end of the agent's output, for an error message."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace")[-2000:]

    def end_ranks(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                stop_descendants(psutil.Process(self.process.pid))

    @uninterrupted()
    def stop(self) -> None:
        """End the agent and every process that it started.

        The agent is killed last, so that it can still clean up if this process dies meanwhile.
        """
        self.end_ranks()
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
    """Take an idle agent with these arguments and this environment, or start a new one.

    The environment must be the same because torch reads many variables only when it is imported.
    """
    with _idle_lock:
        wanted = environment, arguments
        matching = [agent for agent in _idle if (agent.environment, agent.arguments) == wanted]
        for agent in matching:
            _idle.remove(agent)
            if agent.process.poll() is None:
                return agent
            agent.stop()
    return AgentProcess(environment, arguments)


def release(agent: AgentProcess) -> None:
    """Keep `agent` for a later launch. If the pool is full, its oldest agent is stopped."""
    with _idle_lock:
        _idle.append(agent)
        while len(_idle) > _MAX_IDLE:
            _idle.pop(0).stop()
