"""Reporting from a rank that the user's own command started, possibly on another node."""

import atexit
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import psutil

from ...core import patches
from ...sandbox.adapters import free_shared_memory
from ..protocol import Announcement, LaunchDirectory
from . import main as rank_module
from . import worker

_POLL_SECONDS = 0.2


@dataclass
class Attachment:
    """Connects a process to the launch directory, once that process turns out to be a rank."""

    directory: LaunchDirectory
    deadline: float  # A Unix time.
    # Whether the framework kills the process once its function has returned, as Ray does.
    is_pooled: bool
    on_end: list[Callable[[], None]] = field(default_factory=list)
    # This is the last argument of `sys.exit`. It is kept because a shell may hide the exit status
    # from the agent.
    _status: object = None
    # This is the rank's process id. A data-loader worker that the rank forks inherits this object,
    # but is not a rank.
    _pid: int | None = None

    @property
    def is_rank(self) -> bool:
        return self._pid == os.getpid()

    def become_rank(self, rank: int, size: int) -> None:
        """Announce this process as a rank, and report its output, errors and exit from now on."""
        self._pid, directory = os.getpid(), self.directory
        worker.set_place(rank, size)
        sys.stdout.flush()
        stack = rank_module.redirect(directory, rank)
        faulthandler.dump_traceback_later(max(0.1, self.deadline - time.time()), file=stack)
        # An earlier program of the same command may have run as this rank and left this file.
        directory.file("ended", rank).unlink(missing_ok=True)
        directory.put("process", Announcement.of(self._pid, size, is_pooled=self.is_pooled), rank)
        threading.Thread(target=self._obey_agent, args=(stack,), daemon=True).start()
        atexit.register(self.end)
        original_excepthook, original_exit = sys.excepthook, sys.exit

        def exit(status: Any = None) -> NoReturn:
            self._status = status
            original_exit(status)

        def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
            self.fail(error)
            original_excepthook(kind, error, traceback)

        patches.replace(sys, "excepthook", excepthook, patches.Layer.ENVIRONMENT)
        patches.replace(sys, "exit", exit, patches.Layer.ENVIRONMENT)

    def _obey_agent(self, stack: int) -> None:
        """Write this rank's stack when the agent asks for it, and kill the rank at the end.

        The agent cannot signal a process on another node, so it asks by creating files.
        """
        directory, dumped = self.directory, False
        while not directory.has("stop") and directory.has("request"):
            if not dumped and directory.has("stacks"):
                dumped = True
                faulthandler.dump_traceback(stack)
            if time.time() > self.deadline + 60:
                break
            time.sleep(_POLL_SECONDS)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        free_shared_memory()
        os.kill(os.getpid(), signal.SIGKILL)

    def fail(self, error: BaseException) -> None:
        """Report the error, and then block until this process is killed.

        If the rank exited, its peers would lose their connections, and their errors would hide this
        one.
        """
        if self.is_rank:
            rank_module.leave_failure(self.directory, worker.own_rank(), error)
            threading.Event().wait()

    def end(self) -> None:
        """Report that the rank's program has ended. A non-zero exit status counts as a failure."""
        if self._status:
            self.fail(SystemExit(self._status))
        if self.is_rank:
            for listener in self.on_end:
                listener()
            self.directory.put("ended", None, worker.own_rank())

    def reporting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a child process's main function so that its error or its end is reported.

        In a process that multiprocessing starts, errors never reach `sys.excepthook`.
        """

        @functools.wraps(function)
        def reported(*args: Any, **kwargs: Any) -> Any:
            try:
                result = function(*args, **kwargs)
            except SystemExit as ending:
                self._status = ending.code
                self.end()
                raise
            except BaseException as error:
                self.fail(error)
                raise
            self.end()
            return result

        return reported
