"""The agent's view of a launch whose ranks a framework started."""

from dataclasses import replace

import psutil

from ...core.formats.results import LAUNCHER_RANK, Failure
from ..processes import is_alive
from ..protocol import LaunchDirectory, Request
from . import failures
from .loop import LAUNCHER_GRACE_SECONDS, Watched


class FrameworkLaunch(Watched):
    def __init__(self, directory: LaunchDirectory, request: Request) -> None:
        super().__init__(directory, request)
        self._ranks = range(request.world_size)
        self._local: dict[int, psutil.Process | None] = {}
        self._died: list[int] = []  # In the order in which their deaths were noticed.

    def _unfinished(self) -> list[int]:
        has = self.directory.has
        return [r for r in self._ranks if not (has("value", r) or has("failure", r))]

    def _notice_deaths(self) -> None:
        for rank in self._unfinished():
            if rank not in self._local and self.directory.has("process", rank):
                self._local[rank] = self.directory.get("process", rank).local_process()
            process = self._local.get(rank)
            if process and rank not in self._died and not is_alive(process):
                self._died.append(rank)

    def has_ended(self) -> bool:
        return any(self.directory.launcher.has(kind, 0) for kind in ("value", "failure", "exit"))

    def seconds_of_grace(self) -> float | None:
        self._notice_deaths()
        # A worker's last files can arrive after it has ended, so a death alone is no failure.
        died_silently = set(self._died) & set(self._unfinished())
        return LAUNCHER_GRACE_SECONDS if died_silently or self.raised() else None

    def _own_failure(self) -> list[Failure]:
        own = self.directory.launcher
        if own.has("value", 0):
            return []
        found = failures.raised(own, 1) or [failures.death(own, 0, None)]
        story = f"{own.text('log', 0)[-6000:]}\n{own.text('stack', 0)}".strip()
        return [replace(found[0], rank=LAUNCHER_RANK, story=story)]

    def explain(self) -> list[Failure]:
        """The root cause first: a rank's own error, a rank's death, or else the launcher's."""
        directory, unfinished = self.directory, self._unfinished()
        raised = self.raised()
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

    def explain_timeout(self) -> list[Failure]:
        """A worker writes its own stack when time runs out, since it may be on another machine."""
        unfinished = self._unfinished()
        running = [rank for rank in unfinished if self.directory.has("process", rank)]
        found = self.whereabouts(running, [rank for rank in self._ranks if rank not in unfinished])
        if len(running) < len(unfinished) or not running:
            output = self.directory.launcher.text("log", 0)[-6000:] or "It printed nothing."
            found.insert(
                len(running), Failure(LAUNCHER_RANK, "was still running", output, "running")
            )
        return found
