"""The life of one rank: set up, call the function, leave its value or its error."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import cloudpickle
import torch

from ..files import write_atomic
from ..result import Failure
from ..seeding import seed_all
from .processes import die_with_parent
from .protocol import LaunchDirectory
from .task import Task

STACK_SIGNAL = signal.SIGUSR2

_status_file: Path | None = None


def report_status(text: str) -> None:
    """Tell whoever launched this rank what it is busy with."""
    if _status_file is not None:
        write_atomic(_status_file, text.encode())


def _detach(directory: LaunchDirectory, rank: int) -> None:
    """Replace the agent's streams and signal handlers with the rank's own."""
    die_with_parent()
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signum, signal.SIG_DFL)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    log = os.open(directory.file("log", rank), flags)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    stack = os.open(directory.file("stack", rank), flags)
    faulthandler.enable(stack)
    faulthandler.register(STACK_SIGNAL, stack)


def _call(task: Task) -> object:
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    seed_all(os.urandom(16))  # A forked rank starts with the agent's random state.
    return task.unpack()()


def main(path: str) -> None:
    global _status_file
    directory, rank = LaunchDirectory(Path(path)), int(os.environ["RANK"])
    _detach(directory, rank)
    _status_file = directory.file("status", rank)
    try:
        directory.put("value", cloudpickle.dumps(_call(directory.get("task"))), rank)
    except BaseException as error:
        raised_at, story = time.time(), traceback.format_exc()
        print(story, file=sys.stderr, flush=True)
        failure = Failure(rank, f"{type(error).__name__}: {error}".strip(), story)
        directory.put("failure", (raised_at, failure), rank)
        # Exiting would close this rank's sockets and bury its error under its peers' "connection
        # reset". The agent ends every rank once it has read the failure.
        while True:
            signal.pause()


if __name__ == "__main__":
    main(sys.argv[1])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # As a forked rank does: interpreter shutdown can hang on a live process group.
