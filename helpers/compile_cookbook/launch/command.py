"""The agent's side of a user's own command, whose ranks announce themselves as they start."""

import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ..core.results import LAUNCHER_RANK, Failure
from . import failures
from .processes import is_alive, wait_until
from .protocol import LaunchDirectory, Outcome

_GRACE = 8.0  # For a launcher to say what it knows of a dead rank.


@dataclass(frozen=True)
class _Rank:
    process: psutil.Process | None  # None on another node.
    size: int
    is_pooled: bool


class CommandWatch:
    def __init__(self, directory: LaunchDirectory) -> None:
        self._directory, self._request = directory, directory.get("request")
        self._ranks: dict[int, _Rank] = {}
        self._announced: dict[int, object] = {}
        self._died: dict[int, float] = {}
        directory.launcher.path.mkdir()
        with directory.launcher.file("log", 0).open("ab") as log:
            self._command = subprocess.Popen(
                self._request.command.argv,
                cwd=self._request.command.cwd,
                env=self._request.command.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # A launch script may end its own group, with `kill 0`.
            )

    @property
    def _size(self) -> int:
        return max((max(rank + 1, one.size) for rank, one in self._ranks.items()), default=0)

    def _look(self) -> None:
        directory = self._directory
        for path in directory.path.glob("rank*.process"):
            rank = int(path.stem.removeprefix("rank"))
            if self._announced.get(rank) != (announced := directory.get("process", rank)):
                self._announced[rank], (host, pid, started, *rest) = announced, announced
                self._ranks[rank] = _Rank(_local(host, pid, started), *rest)
                self._died.pop(rank, None)
        for rank, one in self._ranks.items():
            if one.process and not is_alive(one.process) and not self._is_done(rank):
                self._died.setdefault(rank, time.monotonic())

    def _is_done(self, rank: int) -> bool:
        return self._directory.has("value", rank) or self._directory.has("ended", rank)

    def _has_ended(self) -> bool:
        """A command may leave its job running in the background."""
        status = self._command.poll()
        if status is None or status:
            return bool(status)
        if self._ranks and all(map(self._is_done, range(self._size))):  # Only a helper is left.
            return True
        return not any(map(is_alive, psutil.Process().children(recursive=True)))

    def _others(self, failed: set[int]) -> list[Failure]:
        """Where the ranks that did not fail are."""
        directory = self._directory
        others = [rank for rank in sorted(self._ranks) if rank not in failed | set(self._died)]
        running = [rank for rank in others if not self._is_done(rank)]
        directory.put("stacks", None)
        wait_until(lambda: all(directory.text("stack", rank) for rank in running), 3.0)
        time.sleep(0.1)
        finished = [Failure(r, "had finished", "", "finished") for r in others if r not in running]
        return [failures.stuck(directory, rank) for rank in running] + finished

    def _launcher_output(self) -> str:
        return failures.last_output(self._directory.launcher.text("log", 0), lines=60)

    def _explain(self) -> list[Failure]:
        """The root cause first: a rank's own error, a rank's death, or else the command's."""
        raised = failures.raised(self._directory, self._size)
        first = [r for r in sorted(self._died, key=self._died.__getitem__) if not self._is_done(r)]
        if first and (not raised or failures.lost_a_peer(raised[0])):
            raised.insert(0, failures.death(self._directory, first[0], self._exit_code(first[0])))
        if raised:
            return raised + self._others({failure.rank for failure in raised})
        if not (status := self._command.poll()):
            return []
        logs = (self._directory.text("log", rank) for rank in sorted(self._ranks))
        output = self._directory.launcher.text("log", 0) + next(filter(None, logs), "")
        said = f", after: {line}" if (line := failures.telling_line(output)) else ""
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        return [Failure(LAUNCHER_RANK, ending + said, failures.last_output(output, lines=60))]

    def _exit_code(self, rank: int) -> int | None:
        process = self._ranks[rank].process
        if process and process.pid == self._command.pid:
            return self._command.poll()
        log = self._directory.launcher.text("log", 0)  # A launcher says which signal it was.
        fatal = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGKILL, signal.SIGILL)
        return next((-one for one in fatal if one.name in log), None)

    def _timed_out(self) -> list[Failure]:
        found = self._others(set())
        if len(found) < self._size or not any(one.state == "running" for one in found):
            story = self._launcher_output()
            found.insert(0, Failure(LAUNCHER_RANK, "was still running", story, "running"))
        return found

    def _watch(self, pause: Callable[[], object]) -> Outcome:
        directory = self._directory
        while True:
            self._look()
            ended = self._has_ended()
            self._look()
            ranks = range(self._size)
            if directory.has("stop"):  # A process has found that this run is no use.
                return Outcome()
            if any(directory.has("value", r) for r in ranks) and all(map(self._is_done, ranks)):
                return Outcome()
            # A framework may kill its workers once they have returned, and then end well.
            lingers = any(time.monotonic() > at + _GRACE for at in self._died.values())
            waiting = any(one.process and is_alive(one.process) for one in self._ranks.values())
            if failures.raised(directory, self._size) or (lingers and waiting):
                time.sleep(0.5)
                self._look()
                return Outcome(failures=self._explain())
            if ended:
                if not self._command.poll():  # A pipe or a later line may hide a rank's death.
                    self._died = {
                        r: t for r, t in self._died.items() if not self._ranks[r].is_pooled
                    }
                return Outcome(failures=self._explain())
            if time.time() > self._request.deadline:
                return Outcome(timed_out=True, failures=self._timed_out())
            pause()

    def outcome(self, pause: Callable[[], object]) -> Outcome:
        """The caller ends what is left on this machine."""
        try:
            outcome = self._watch(pause)
        finally:
            self._directory.put("stop", None)
            if any(one.process is None for one in self._ranks.values()):
                time.sleep(1.0)  # For the ranks on other nodes to read it.
        outcome.world_size = self._size
        return outcome


def _local(host: str, pid: int, started: float) -> psutil.Process | None:
    with suppress(psutil.Error):
        if host == socket.gethostname():
            process = psutil.Process(pid)
            return process if abs(process.create_time() - started) < 2 else None
    return None
