"""The agent's view of a launch whose ranks a framework started."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import psutil

from ..core.results import LAUNCHER_RANK, Failure
from . import failures
from .processes import is_alive, wait_until
from .protocol import LaunchDirectory, Outcome, Request

# How long a launcher gets to say what it knows of a failed worker, and to stop the others.
_GRACE = 8.0


class HostedWatch:
    def __init__(self, directory: LaunchDirectory, request: Request, host: psutil.Process) -> None:
        self._directory, self._request, self._host = directory, request, host
        self._ranks = range(request.world_size)
        self._local: dict[int, psutil.Process | None] = {}
        self._died: list[int] = []  # Without a word, in the order in which it was noticed.

    def _unfinished(self) -> list[int]:
        has = self._directory.has
        return [r for r in self._ranks if not (has("value", r) or has("failure", r))]

    def _find(self, rank: int) -> psutil.Process | None:
        """The rank's process, unless it is on another machine."""
        pid, started = self._directory.get("process", rank)
        with suppress(psutil.Error):
            if abs((process := psutil.Process(pid)).create_time() - started) < 2:
                return process
        return None

    def _notice_deaths(self) -> None:
        for rank in self._unfinished():
            if rank not in self._local and self._directory.has("process", rank):
                self._local[rank] = self._find(rank)
            process = self._local.get(rank)
            if process and rank not in self._died and not is_alive(process):
                self._died.append(rank)

    def _trouble(self) -> bool:
        # A worker's last files can arrive after it has ended, so `_died` is read against them.
        silent = set(self._died) & set(self._unfinished())
        return bool(silent or failures.raised(self._directory, len(self._ranks)))

    def _ended(self) -> bool:
        own = self._directory.launcher
        return own.has("value", 0) or own.has("failure", 0) or not is_alive(self._host)

    def _own_failure(self) -> list[Failure]:
        own = self._directory.launcher
        if own.has("value", 0):
            return []
        found = failures.raised(own, 1) or [failures.death(own, 0, None)]
        story = f"{own.text('log', 0)[-6000:]}\n{own.text('stack', 0)}".strip()
        return [replace(found[0], rank=LAUNCHER_RANK, story=story)]

    def _explain(self) -> list[Failure]:
        """The root cause first: a rank's own error, a rank's death, or else the launcher's."""
        directory, unfinished = self._directory, self._unfinished()
        raised = failures.raised(directory, len(self._ranks))
        if raised and not failures.lost_a_peer(raised[0]):
            return raised
        began = [rank for rank in unfinished if directory.has("process", rank)]
        silent = [rank for rank in began if not directory.text("stopped", rank)]
        silent = silent if silent or raised else began
        if dead := [rank for rank in self._died if rank in silent][:1] or silent:
            told = directory.launcher.text("log", 0)[-3000:]
            deaths = (failures.death(directory, rank, None) for rank in dead)
            return [replace(d, story=f"{d.story}\n{told}".strip()) for d in deaths]
        never = [Failure(rank, "was never started by the launcher", "") for rank in unfinished]
        return raised or self._own_failure() or never

    def _stacks(self) -> list[Failure]:
        """A worker writes its own stack when time runs out, since it may be on another machine."""
        directory, unfinished = self._directory, self._unfinished()
        began = [rank for rank in self._ranks if directory.has("process", rank)]
        running = [rank for rank in unfinished if rank in began]
        wait_until(lambda: all(directory.text("stack", rank) for rank in running), 5.0)
        time.sleep(0.3)
        found = [failures.stuck(directory, rank) for rank in running]
        if len(running) < len(unfinished) or not running:
            story = directory.launcher.text("log", 0)[-6000:] or "It printed nothing."
            found.append(Failure(LAUNCHER_RANK, "was still running", story, "running"))
        return found + [
            Failure(r, "had finished", "", "finished") for r in self._ranks if r not in unfinished
        ]

    def outcome(self, pause: Callable[[], object]) -> Outcome:
        give_up = None
        while not self._ended():
            self._notice_deaths()
            if not self._trouble():
                give_up = None
            elif time.monotonic() > (give_up := give_up or time.monotonic() + _GRACE):
                break
            if time.time() > self._request.deadline and not give_up:
                return Outcome(timed_out=True, failures=self._stacks())
            pause()
        return Outcome(failures=self._explain())
