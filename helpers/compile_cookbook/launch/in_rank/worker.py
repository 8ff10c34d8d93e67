"""A rank that a framework started, and not the agent. It leaves the same files."""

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

_place: tuple[int, int] | None = None  # Of a rank that the environment does not number.


def set_place(rank: int, world_size: int) -> None:
    global _place
    _place = rank, world_size


def own_world_size() -> int:
    return _place[1] if _place else int(os.environ.get("WORLD_SIZE", 1))


def own_rank() -> int:
    if _place:
        return _place[0]
    # Lightning's first process has neither variable, and its others have only the second.
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))


@dataclass(frozen=True)
class Worker:
    """Call it in each of the framework's workers. It returns, or raises, as the function does."""

    scratch: Path
    name: str  # Of the launch directory, in `scratch`.
    deadline: float  # By the wall clock.
    threads: int

    @property
    def directory(self) -> LaunchDirectory:
        return LaunchDirectory(self.scratch / self.name)

    def moved(self, scratch: Path) -> Self:
        return replace(self, scratch=scratch)

    def __call__(self) -> None:
        directory, rank = self.directory, own_rank()
        stack = rank_module.redirect(directory, rank)
        faulthandler.dump_traceback_later(max(0.1, self.deadline - time.time()), file=stack)
        # A failure that torchrun is going to retry is not yet the run's.
        restarts, most = (
            int(os.environ.get(f"TORCHELASTIC_{name}", 0))
            for name in ("RESTART_COUNT", "MAX_RESTARTS")
        )
        if final := restarts >= most:
            directory.put("process", Announcement.of(os.getpid(), own_world_size()), rank)
            # A launcher ends the others with SIGTERM once one has failed. They are not the cause.
            stopped = os.open(directory.file("stopped", rank), os.O_WRONLY | os.O_CREAT)
            faulthandler.register(signal.SIGTERM, stopped, chain=True)
        try:
            rank_module.call(directory, rank, self.threads, self.scratch)
        except BaseException as error:
            if final and not directory.text("stopped", rank):
                rank_module.leave_failure(directory, rank, error)
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()


def run_from(path: str) -> None:
    """What the script of a launch runs."""
    pickle.loads(Path(path).read_bytes())()
