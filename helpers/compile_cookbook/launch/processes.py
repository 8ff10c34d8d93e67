"""Making sure that processes end."""

import ctypes
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent() -> None:
    """Ask Linux to kill this process when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that it can still be found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Wait at most `seconds` for `condition`, and return whether it became true."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def stop_descendants(root: psutil.Process) -> None:
    """End every process that descends from `root`.

    SIGTERM comes first so that a C++ compiler removes its half-written output, which would
    otherwise stay in Inductor's cache. Later rounds catch what was forked meanwhile.
    """
    for signum in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGKILL):
        try:
            living = [child for child in root.children(recursive=True) if is_alive(child)]
        except psutil.NoSuchProcess:
            return
        if not living:
            return
        signal_and_wait(living, signum, 1.0)


def signal_and_wait(processes: list[psutil.Process], signum: int, seconds: float) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signum)
    wait_until(lambda: not any(map(is_alive, processes)), seconds)
