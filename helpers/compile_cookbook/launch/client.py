"""The caller's side of a launch, which hands the work to agents and waits for the outcome."""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import cloudpickle

from ..core.formats.results import Failure
from ..core.settings import Settings
from ..core.system import scratch
from ..core.system.interrupts import uninterrupted
from ..core.system.paths import portable, users_line
from ..sandbox.layer import Layer
from . import agent_pool, network
from .agent_pool import AgentProcess
from .environment import first_gpus, for_ranks
from .frameworks.hosted import Launch, host
from .in_rank.worker import Worker
from .protocol import HASH_SEEDS, Command, LaunchDirectory, Outcome, Request
from .task import Task

# The agent gets this many seconds beyond a run's time limit, because it has to import torch before
# the run's clock starts.
_AGENT_GRACE = 300.0
_LOG_LIMIT = 10_000_000


def _read_log(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        skipped = file.seek(max(0, path.stat().st_size - _LOG_LIMIT))
        notice = f"[the first {skipped} bytes are left out]\n" if skipped else ""
        return notice + file.read().decode(errors="replace")


def _portable(failure: Failure) -> Failure:
    """Shorten the paths in a failure, and record which line of the user's code it came from."""
    where = users_line(failure.story, innermost_first=not failure.exception)
    summary, traceback = portable(failure.summary), portable(failure.story)
    return replace(failure, summary=summary, story=traceback, where=where)


class Running:
    """A launch that has been handed to its agents."""

    def __init__(
        self,
        agents: list[AgentProcess],
        directory: LaunchDirectory,
        request: Request,
        interrupted: list[AgentProcess],
        store: object = None,
    ) -> None:
        # The ranks meet at this TCPStore, so it must stay alive while they run.
        self._store = store
        self._agents, self._directory, self._request = agents, directory, request
        self._deadline = time.monotonic() + request.timeout + _AGENT_GRACE
        self._interrupted = interrupted  # The launcher ends these agents once it has cleaned up.
        directory.put("request", replace(request, agents=len(agents)))
        for agent in agents:
            agent.send(directory.path, is_second=agent is not agents[0])

    @uninterrupted()
    def stop(self) -> None:
        for agent in self._agents:
            agent.stop()

    def poll(self) -> Outcome | None:
        """Return how the launch ended, or None if it is still running."""
        directory, ranks = self._directory, range(self._request.world_size)
        awaited = ["outcome"] if len(self._agents) == 1 else ["outcome", "second_agent_done"]
        if not all(map(directory.has, awaited)):
            is_lost = directory.has("lost") or time.monotonic() > self._deadline
            for agent in reversed(self._agents):
                if is_lost or agent.process.poll() is not None:
                    raise RuntimeError(
                        f"The process that starts the ranks stopped working (exit status "
                        f"{agent.process.returncode}).\n{agent.last_words()}"
                    )
            return None
        outcome: Outcome = directory.get("outcome")
        if self._request.command:
            ranks = range(outcome.world_size)
            outcome.launcher_log = _read_log(directory.launcher.file("log", 0))
        outcome.logs = [_read_log(directory.file("log", rank)) for rank in ranks]
        outcome.failures = [_portable(failure) for failure in outcome.failures]
        if not (outcome.failures or self._request.layer):  # A script in a sandbox returns nothing.
            outcome.values = [cloudpickle.loads(directory.get("value", rank)) for rank in ranks]
        return outcome

    def wait(self, on_status: Callable[[str], None]) -> Outcome:
        try:
            while not (outcome := self.poll()):
                on_status(self._directory.text("status", 0) or "starting")
                time.sleep(0.02)
        except BaseException:
            self._interrupted += self._agents
            with uninterrupted():
                for agent in self._agents:
                    agent.end_ranks()
            raise
        for agent in self._agents:
            agent_pool.release(agent)
        return outcome


class Launcher:
    """Starts launches that share a scratch directory, which is removed after the `with` block.

    Ranks are forked from an agent that has imported torch and the modules in `preload`, and has
    done nothing else. If those imports start CUDA, or with `new_interpreters`, each rank is a new
    Python process. With `two_hash_seeds`, the ranks do not all iterate over a set in the same
    order.

    Set `remote` if the ranks run on an existing Ray cluster. The scratch directory is created in
    `within`. `library` is the sandbox's shared library, which the agent must have loaded in order
    to run anything in a `Layer`.
    """

    def __init__(
        self,
        *,
        use_gpus: bool = False,
        new_interpreters: bool = False,
        two_hash_seeds: bool = False,
        preload: Sequence[str] = (),
        remote: bool = False,
        within: Path | None = None,
        library: Path | None = None,
    ) -> None:
        self._within, self.library, self._preload = within, library, preload
        self._interrupted: list[AgentProcess] = []
        self._fork = sys.platform == "linux" and not new_interpreters
        self._use_gpus, self._remote, self._two_hash_seeds = use_gpus, remote, two_hash_seeds

    def start_agents(self, world_size: int) -> None:
        """Let the agents import torch now, while the caller is busy with something else."""
        for agent in self._agents(world_size, fork=self._fork):
            agent_pool.release(agent)

    def __enter__(self) -> Self:
        self.scratch = scratch.make(self._within)
        return self

    @uninterrupted()
    def __exit__(self, *_: object) -> None:
        """An agent is ended last, because it is what cleans up if this process is killed."""
        scratch.remove_with_memory(self.scratch)
        while self._interrupted:
            self._interrupted.pop().stop()
        scratch.remove_with_memory(self.scratch)  # The agent may have written there meanwhile.

    def start(
        self,
        function: Callable[[], object],
        world_size: int,
        *,
        timeout: float,
        threads: int = 1,
        directory: LaunchDirectory | None = None,
        new_interpreters: bool = False,
        **options: Any,
    ) -> Running:
        """Call `function()` on `world_size` new ranks, in the environment that torchrun sets.

        `options` are further fields of the `Request`.
        """
        directory, store = self._directory(function, directory), network.loopback_store()
        request = Request(
            world_size, store.port, timeout, threads, two_hash_seeds=self._two_hash_seeds, **options
        )
        agents = self._agents(world_size, fork=self._fork and not new_interpreters)
        return Running(agents, directory, request, self._interrupted, store)

    def run(
        self,
        function: Callable[[], object],
        world_size: int,
        *,
        on_status: Callable[[str], None] = lambda text: None,
        **options: Any,
    ) -> Outcome:
        """Call `start`, and wait for the outcome."""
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
        """Run a command that starts its own ranks, and wait for the outcome.

        The caller must set up the command's environment so that its ranks report to `directory`.
        """
        timeout = deadline - time.time()
        request = Request(0, 0, timeout, 1, deadline=deadline, command=command, layer=layer)
        agents = self._agents(1, fork=False)
        return Running(agents, directory, request, self._interrupted).wait(on_status)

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
        """Run `function(scratch)` on ranks that are started by a framework's launcher.

        `start` is called in a new process, and must run that launcher. Unless the settings have a
        `ray_address`, the process is cut off from the network, if the machine allows that.
        """
        directory, deadline = self._directory(function), time.time() + timeout
        worker = Worker(self.scratch, directory.path.name, deadline, threads)
        launcher_files = directory.launcher
        launcher_files.path.mkdir()
        launcher_files.put("task", Task.of(partial(host, Task.of(start), worker, settings)))
        request = Request(settings.world_size, 0, timeout, threads, hosted=True, deadline=deadline)
        if self._use_gpus and not self._remote:
            # A framework takes every GPU that it sees: one rank of Trainer would use DataParallel.
            visible = {"CUDA_VISIBLE_DEVICES": first_gpus(settings.world_size)}
            request = replace(request, variables=visible)
        # A framework may count the GPUs as it is imported, before some of them are hidden from it.
        agents = self._agents(1, fork=self._fork and not self._use_gpus)
        outcome = Running(agents, directory, request, self._interrupted).wait(on_status)
        outcome.launcher_log = _read_log(launcher_files.file("log", 0))
        outcome.exposed = launcher_files.has("value", 0) and cloudpickle.loads(
            launcher_files.get("value", 0)
        )
        return outcome

    def new_directory(self) -> LaunchDirectory:
        return LaunchDirectory(Path(tempfile.mkdtemp(prefix="launch-", dir=self.scratch)))

    def _directory(
        self, function: Callable[..., object], directory: LaunchDirectory | None = None
    ) -> LaunchDirectory:
        directory = directory or self.new_directory()
        directory.put("task", Task.of(function))
        return directory

    def _agents(self, world_size: int, *, fork: bool) -> list[AgentProcess]:
        """Take the agents for a launch from the pool. Forked ranks need one for each hash seed."""
        environment = for_ranks(use_gpus=self._use_gpus, remote=self._remote)
        if self.library:
            libraries = [environment.get("LD_PRELOAD"), str(self.library)]
            environment["LD_PRELOAD"] = ":".join(filter(None, libraries))
        if not fork:
            return [agent_pool.acquire(["plain"], environment)]
        seeds = [{"PYTHONHASHSEED": seed} for seed in HASH_SEEDS[:world_size]]
        return [
            agent_pool.acquire(["preload", *self._preload], environment | seed)
            for seed in (seeds if self._two_hash_seeds else [{}])
        ]
