"""What a rank does: it sets itself up, calls the function, and writes the result or the error."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import cloudpickle

from ...core.formats.results import Failure
from ...core.system.files import write_atomic
from ..processes import die_with_parent
from ..protocol import LaunchDirectory

STACK_SIGNAL = signal.SIGUSR2

_status_file: Path | None = None
_place: tuple[LaunchDirectory, int] | None = None


def report_status(text: str) -> None:
    """Tell whoever launched this rank what it is busy with."""
    if _status_file is not None:
        write_atomic(_status_file, text.encode())


def count_as_finished() -> None:
    """Report that this rank has returned None. A launch ends once all ranks have."""
    assert _place is not None
    with suppress(ValueError):  # Only the main thread may set a handler.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _place[0].put("value", cloudpickle.dumps(None), _place[1])


def count_as_running() -> None:
    """Undo `count_as_finished` for this rank."""
    assert _place is not None
    _place[0].file("value", _place[1]).unlink(missing_ok=True)


def finish_all_ranks() -> None:
    """End the launch as a success, wherever the other ranks stand."""
    assert _place is not None
    _place[0].put("finished", None)


def finish(*, leave: bool = False) -> NoReturn:
    """Count as finished, and wait here for the agent to end this process.

    Nothing unwinds, so no `finally` block or signal handler of a script saves a checkpoint.
    With `leave` it exits at once, and a peer that still waits for it gets an error.
    """
    count_as_finished()
    while not leave:
        time.sleep(60)
    os._exit(0)


def redirect(directory: LaunchDirectory, rank: int) -> int:
    """Send this process's output and status to the rank's files.

    Returns the file descriptor to which stack dumps should be written.
    """
    global _status_file, _place
    _status_file, _place = directory.file("status", rank), (directory, rank)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    log = os.open(directory.file("log", rank), flags)
    os.dup2(log, 1)
    os.dup2(log, 2)
    stack = os.open(directory.file("stack", rank), flags)
    faulthandler.enable(stack)
    return stack


def call(directory: LaunchDirectory, rank: int, threads: int, *arguments: object) -> None:
    """Call the launch's function with `arguments`, and write its return value for the client."""
    # A forked rank inherits the agent's thread count and random state, so both are set again.
    if torch := sys.modules.get("torch"):
        from ...core.seeding import seed_all

        torch.set_num_threads(threads)
        seed_all(os.urandom(16))
    value = directory.get("task").unpack()(*arguments)
    directory.put("value", cloudpickle.dumps(value), rank)


def leave_failure(directory: LaunchDirectory, rank: int, error: BaseException) -> None:
    """Print the error, and write it to the launch directory with the time at which it occurred."""
    raised_at, formatted = time.time(), "".join(traceback.format_exception(error))
    print(formatted, file=sys.stderr, flush=True)
    failure = Failure(
        rank, f"{type(error).__name__}: {error}".strip(), formatted, exception=type(error).__name__
    )
    directory.put("failure", (raised_at, failure), rank)


def main(path: str, number: str) -> None:
    directory, rank = LaunchDirectory(Path(path)), int(number)
    die_with_parent()
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signum, signal.SIG_DFL)  # Drop the handlers inherited from the agent.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.register(STACK_SIGNAL, redirect(directory, rank))
    try:
        call(directory, rank, int(os.environ["OMP_NUM_THREADS"]))
    except BaseException as error:
        leave_failure(directory, rank, error)
        # Exiting would close this rank's sockets and bury its error under its peers' "connection
        # reset". The agent ends every rank once it has read the failure.
        while True:
            signal.pause()


def start(path: str, number: str) -> NoReturn:
    """The entry point of a rank, whether it is forked or a new interpreter."""
    main(path, number)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # Interpreter shutdown can hang on a live process group.
