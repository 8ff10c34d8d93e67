"""A progress line that says what a long check is doing, and disappears when it ends."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core.system.files import write_atomic
from ..core.system.text import printable

# `compile-cookbook run` sets this to a file, and shows that file's contents in the terminal.
PROGRESS_FILE = "COMPILE_COOKBOOK_PROGRESS_FILE"
# tools/refresh.py sets this to a folder, to collect the results of a notebook that it runs without
# parameters.
RESULTS_COPY = "COMPILE_COOKBOOK_RESULTS_COPY"


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def show(value: object) -> None:
    if in_notebook():
        from IPython.display import display

        display(value)


def announce(line: str) -> None:
    """Print a permanent line if the progress line cannot be shown, as in a CI job's log."""
    if not (os.environ.get(PROGRESS_FILE) or in_notebook() or sys.stderr.isatty()):
        print(printable(line), file=sys.stderr, flush=True)


def _writer() -> Callable[[str], object]:
    """Return a function that replaces the progress line, wherever that line is shown."""
    if path := os.environ.get(PROGRESS_FILE):

        def to_file(line: str) -> None:
            with suppress(OSError):
                write_atomic(Path(path), line.encode())

        return to_file
    if in_notebook():
        from IPython.display import display

        handle = display({"text/plain": ""}, raw=True, display_id=True)
        return lambda line: handle.update({"text/plain": line}, raw=True)
    if sys.stderr.isatty():
        return lambda line: print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
    return lambda line: None


@contextmanager
def progress(name: str) -> Iterator[Callable[[str], None]]:
    write, started = _writer(), time.monotonic()
    shown = ""

    def update(status: str) -> None:
        nonlocal shown
        if (line := f"{name}, {status} ({time.monotonic() - started:.0f} s)") != shown:
            write(printable(shown := line))

    try:
        yield update
    finally:
        write("")
