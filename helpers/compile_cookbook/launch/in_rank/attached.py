"""A process of the user's own command that turns out to be a rank. It may be on another node."""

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

_POLL = 0.2


@dataclass
class Attachment:
    directory: LaunchDirectory
    deadline: float  # By the wall clock.
    is_pooled: bool  # Its framework kills it once its function has returned, as Ray does.
    on_end: list[Callable[[], None]] = field(default_factory=list)
    _status: object = None  # What it last gave sys.exit. A shell may hide that from the agent.
    _pid: int | None = None  # A forked data-loader worker is no rank, though its parent is.

    @property
    def is_rank(self) -> bool:
        return self._pid == os.getpid()

    def become_rank(self, rank: int, size: int) -> None:
        self._pid, directory = os.getpid(), self.directory
        worker.set_place(rank, size)
        sys.stdout.flush()
        stack = rank_module.redirect(directory, rank)
        faulthandler.dump_traceback_later(max(0.1, self.deadline - time.time()), file=stack)
        directory.file("ended", rank).unlink(missing_ok=True)  # By an earlier program.
        directory.put("process", Announcement.of(self._pid, size, is_pooled=self.is_pooled), rank)
        threading.Thread(target=self._serve, args=(stack,), daemon=True).start()
        atexit.register(self.end)
        report, leave = sys.excepthook, sys.exit

        def exit(status: Any = None) -> NoReturn:
            self._status = status
            leave(status)

        def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
            self.fail(error)
            report(kind, error, traceback)

        patches.replace(sys, "excepthook", excepthook, patches.Layer.ENVIRONMENT)
        patches.replace(sys, "exit", exit, patches.Layer.ENVIRONMENT)

    def _serve(self, stack: int) -> None:
        """The agent cannot signal a process on another node, so it leaves files."""
        directory, dumped = self.directory, False
        while not directory.has("stop") and directory.has("request"):
            if not dumped and directory.has("stacks"):
                dumped = True
                faulthandler.dump_traceback(stack)
            if time.time() > self.deadline + 60:
                break
            time.sleep(_POLL)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        free_shared_memory()
        os.kill(os.getpid(), signal.SIGKILL)

    def fail(self, error: BaseException) -> None:
        """Stay, as a rank of ours does, so that the peers' lost connections do not hide this."""
        if self.is_rank:
            rank_module.leave_failure(self.directory, worker.own_rank(), error)
            threading.Event().wait()

    def end(self) -> None:
        if self._status:
            self.fail(SystemExit(self._status))
        if self.is_rank:
            for listener in self.on_end:
                listener()
            self.directory.put("ended", None, worker.own_rank())

    def reporting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For the function of a process whose errors never reach `sys.excepthook`."""

        @functools.wraps(function)
        def reported(*args: Any, **kwargs: Any) -> Any:
            try:
                found = function(*args, **kwargs)
            except SystemExit as ending:
                self._status = ending.code
                self.end()
                raise
            except BaseException as error:
                self.fail(error)
                raise
            self.end()
            return found

        return reported
