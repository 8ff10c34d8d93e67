"""A rank that is started by a framework's launcher. It writes the same files as any other rank."""

import faulthandler
import os
import pickle
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ..protocol import Announcement, LaunchDirectory
from . import main as rank_module

# This is the rank and the world size of a process that the user's command started. They take
# precedence over RANK and WORLD_SIZE, which such a process may not have.
_place: tuple[int, int] | None = None


def set_place(rank: int, world_size: int) -> None:
    global _place
    _place = rank, world_size


def own_world_size() -> int:
    return _place[1] if _place else int(os.environ.get("WORLD_SIZE", 1))


def own_rank() -> int:
    if _place:
        return _place[0]
    # Lightning's first process has neither variable, and its other processes have only LOCAL_RANK.
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))


@dataclass(frozen=True)
class Worker:
    """Each of the framework's workers calls this object, which runs the launch's function.

    If the function raises an error, the error is recorded and then raised again.
    """

    scratch: Path
    name: str  # The name of the launch directory inside `scratch`.
    deadline: float  # A Unix time.
    threads: int

    @property
    def directory(self) -> LaunchDirectory:
        return LaunchDirectory(self.scratch / self.name)

    def moved(self, scratch: Path) -> Self:
        """Return the same worker for a node that has its own copy of the scratch directory."""
        return replace(self, scratch=scratch)

    def __call__(self) -> None:
        directory, rank = self.directory, own_rank()
        stack = rank_module.redirect(directory, rank)
        faulthandler.dump_traceback_later(max(0.1, self.deadline - time.time()), file=stack)
        # A failure does not count as long as torchrun is going to restart the ranks.
        restarts, max_restarts = (
            int(os.environ.get(f"TORCHELASTIC_{name}", 0))
            for name in ("RESTART_COUNT", "MAX_RESTARTS")
        )
        if is_last_attempt := restarts >= max_restarts:
            directory.put("process", Announcement.of(os.getpid(), own_world_size()), rank)
            # Once one rank has failed, a launcher ends the others with SIGTERM. This file marks
            # such a rank, so that it is not taken for the cause.
            stopped = os.open(directory.file("stopped", rank), os.O_WRONLY | os.O_CREAT)
            faulthandler.register(signal.SIGTERM, stopped, chain=True)
        try:
            rank_module.call(directory, rank, self.threads, self.scratch)
        except BaseException as error:
            if is_last_attempt and not directory.text("stopped", rank):
                rank_module.leave_failure(directory, rank, error)
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()


def run_from(path: str) -> None:
    """Call the `Worker` that is pickled at `path`. The script in `Launch.script` does this."""
    pickle.loads(Path(path).read_bytes())()
