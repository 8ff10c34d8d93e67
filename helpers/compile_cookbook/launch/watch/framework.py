"""Watching a launch whose ranks are started by a framework's launcher."""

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
        # These ranks are in the order in which their deaths were noticed.
        self._died: list[int] = []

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

    def _launcher_failure(self) -> list[Failure]:
        """Return the failure of the process that ran the launcher, if that process failed."""
        launcher = self.directory.launcher
        if launcher.has("value", 0):
            return []
        found = failures.raised(launcher, 1) or [failures.death(launcher, 0, None)]
        output = f"{launcher.text('log', 0)[-6000:]}\n{launcher.text('stack', 0)}".strip()
        return [replace(found[0], rank=LAUNCHER_RANK, story=output)]

    def explain(self) -> list[Failure]:
        """Put the root cause first: a rank's error, a rank's death, or the launcher's failure."""
        directory, unfinished = self.directory, self._unfinished()
        raised = self.raised()
        if raised and not failures.lost_a_peer(raised[0]):
            return raised
        began = [rank for rank in unfinished if directory.has("process", rank)]
        # A rank that the launcher stopped with SIGTERM is blamed only if nothing else can be.
        suspects = [rank for rank in began if not directory.text("stopped", rank)]
        if not (suspects or raised):
            suspects = began
        if dead := [rank for rank in self._died if rank in suspects][:1] or suspects:
            launcher_output = directory.launcher.text("log", 0)[-3000:]
            deaths = (failures.death(directory, rank, None) for rank in dead)
            return [
                replace(death, story=f"{death.story}\n{launcher_output}".strip())
                for death in deaths
            ]
        never_started = [
            Failure(rank, "was never started by the launcher", "") for rank in unfinished
        ]
        return raised or self._launcher_failure() or never_started

    def explain_timeout(self) -> list[Failure]:
        """Each worker writes its own stack when time runs out, since it may be on another node."""
        unfinished = self._unfinished()
        running = [rank for rank in unfinished if self.directory.has("process", rank)]
        found = self.whereabouts(running, [rank for rank in self._ranks if rank not in unfinished])
        if len(running) < len(unfinished) or not running:
            output = self.directory.launcher.text("log", 0)[-6000:] or "It printed nothing."
            found.insert(
                len(running), Failure(LAUNCHER_RANK, "was still running", output, "running")
            )
        return found
