"""Watching a user's own command, whose ranks announce themselves as they start."""

import signal
import subprocess
import time

import psutil

from ...core.formats.results import LAUNCHER_RANK, Failure
from ..processes import is_alive
from ..protocol import Announcement, LaunchDirectory, Request
from . import failures
from .loop import LAUNCHER_GRACE_SECONDS, Watched


class CommandLaunch(Watched):
    def __init__(self, directory: LaunchDirectory, request: Request) -> None:
        super().__init__(directory, request)
        assert request.command is not None
        self._ranks: dict[int, Announcement] = {}
        self._local: dict[int, psutil.Process] = {}  # The ranks that are on this machine.
        # These ranks are in the order in which their deaths were noticed.
        self._died: list[int] = []
        directory.launcher.path.mkdir()
        with directory.launcher.file("log", 0).open("ab") as log:
            self._command = subprocess.Popen(
                request.command.argv,
                cwd=request.command.cwd,
                env=request.command.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # A launch script may end its own group, with `kill 0`.
            )

    @property
    def world_size(self) -> int:
        return max(
            (max(rank + 1, announced.world_size) for rank, announced in self._ranks.items()),
            default=0,
        )

    def _update_ranks(self) -> None:
        """Take note of the ranks that have announced themselves, and of those that have died."""
        for path in self.directory.path.glob("rank*.process"):
            rank = int(path.stem.removeprefix("rank"))
            if self._ranks.get(rank) != (announced := self.directory.get("process", rank)):
                self._ranks[rank] = announced
                self._died = [other for other in self._died if other != rank]
                self._local.pop(rank, None)
                if process := announced.local_process():
                    self._local[rank] = process
        for rank, process in self._local.items():
            if not (is_alive(process) or self._is_done(rank) or rank in self._died):
                self._died.append(rank)

    def _is_done(self, rank: int) -> bool:
        return self.directory.has("value", rank) or self.directory.has("ended", rank)

    def _command_has_ended(self) -> bool:
        """Return whether the command has ended, along with any job that it left running."""
        status = self._command.poll()
        if status is None or status:
            return bool(status)
        if self._ranks and all(map(self._is_done, range(self.world_size))):
            return True  # Any process that is still running is a helper, and not a rank.
        return not any(map(is_alive, psutil.Process().children(recursive=True)))

    def _was_stopped_by_the_check(self) -> bool:
        """Return whether all ranks are done, and the check itself stopped at least one."""
        if self.directory.has("finished"):
            return True
        ranks = range(self.world_size)
        return any(self.directory.has("value", r) for r in ranks) and all(map(self._is_done, ranks))

    def has_ended(self) -> bool:
        self._update_ranks()
        command_has_ended = self._command_has_ended()
        self._update_ranks()
        if command_has_ended and not self._command.poll():
            # A framework may kill its workers once they have returned, and then exit with status 0.
            # The death of any other rank is a failure, even if a pipe or a later line of a shell
            # script hides it from the exit status.
            self._died = [rank for rank in self._died if not self._ranks[rank].is_pooled]
        return command_has_ended or self._was_stopped_by_the_check()

    def seconds_of_grace(self) -> float | None:
        if self.raised():
            return 0.5
        others_wait = self._died and any(map(is_alive, self._local.values()))
        return LAUNCHER_GRACE_SECONDS if others_wait else None

    def _other_ranks(self, failed: set[int]) -> list[Failure]:
        """Ask the ranks that did not fail for their stacks, and report where each one is."""
        others = [rank for rank in sorted(self._ranks) if rank not in {*failed, *self._died}]
        running = [rank for rank in others if not self._is_done(rank)]
        self.directory.put("stacks", None)
        return self.whereabouts(running, [rank for rank in others if rank not in running])

    def _launcher_output(self) -> str:
        return failures.last_output(self.directory.launcher.text("log", 0), lines=60)

    def explain(self) -> list[Failure]:
        """Put the root cause first: a rank's error, a rank's death, or the command's failure."""
        if self._was_stopped_by_the_check():
            return []
        raised = self.raised()
        dead = [rank for rank in self._died if not self._is_done(rank)]
        if dead and (not raised or failures.lost_a_peer(raised[0])):
            raised.insert(0, failures.death(self.directory, dead[0], self._exit_code(dead[0])))
        if raised:
            return raised + self._other_ranks({failure.rank for failure in raised})
        if not (status := self._command.poll()):
            return []
        logs = (self.directory.text("log", rank) for rank in sorted(self._ranks))
        output = self.directory.launcher.text("log", 0) + next(filter(None, logs), "")
        detail = f", after: {line}" if (line := failures.telling_line(output)) else ""
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        return [Failure(LAUNCHER_RANK, ending + detail, failures.last_output(output, lines=60))]

    def _exit_code(self, rank: int) -> int | None:
        """Return the exit code of a rank that has died, or None if it cannot be found out."""
        if self._local[rank].pid == self._command.pid:
            return self._command.poll()
        # Launchers print the name of the signal that killed a rank.
        log = self.directory.launcher.text("log", 0)
        fatal = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGKILL, signal.SIGILL)
        return next((-signum for signum in fatal if signum.name in log), None)

    def explain_timeout(self) -> list[Failure]:
        found = self._other_ranks(set())
        if len(found) < self.world_size or not any(rank.state == "running" for rank in found):
            output = self._launcher_output()
            found.insert(0, Failure(LAUNCHER_RANK, "was still running", output, "running"))
        return found

    def close(self) -> None:
        self.directory.put("stop", None)
        if len(self._local) < len(self._ranks):
            time.sleep(1.0)  # The ranks on other nodes need time to see that file.
