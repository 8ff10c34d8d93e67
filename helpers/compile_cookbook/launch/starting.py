"""Starting ranks directly, either as forks of this process or as new interpreters."""

import os
import sys
import traceback
from collections.abc import Iterable
from typing import NoReturn

from .in_rank import main as rank_main
from .protocol import Announcement, LaunchDirectory, Request, python_code


class Children:
    """The ranks that this process has started. They write their files to `directory`."""

    def __init__(
        self, directory: LaunchDirectory, request: Request, ranks: Iterable[int], *, fork: bool
    ) -> None:
        self._directory = directory
        self._running: dict[int, int] = {}
        for rank in ranks:
            if (pid := os.fork()) == 0:
                _become_rank(directory, request, rank, fork)
            self._running[rank] = pid
            directory.put("process", Announcement.of(pid, request.world_size), rank)

    def note_exits(self) -> None:
        """Write the exit status of each rank that has ended, since only its parent can learn it."""
        for rank, pid in list(self._running.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._running[rank]
                self._directory.put("exit", os.waitstatus_to_exitcode(status), rank)


def _become_rank(directory: LaunchDirectory, request: Request, rank: int, fork: bool) -> NoReturn:
    """Run a rank in this newly forked process. Without `fork`, exec a new interpreter for it."""
    try:
        os.environ |= request.environment(rank, directory.path.name)
        if fork:
            rank_main.start(str(directory.path), str(rank))
        program = ["-Pc", python_code(rank_main.__name__), str(directory.path), str(rank)]
        os.execv(sys.executable, [sys.executable, *program])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
