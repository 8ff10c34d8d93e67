"""Taking this machine's directories out of text that is going to be published."""

import os
import re
import sys
import sysconfig
import tempfile
import traceback
from functools import cache
from pathlib import Path
from types import FrameType

_CELL = re.compile(r"[^\s\"'`(]*ipykernel_\d+/\d+\.py|<ipython-input-[\w-]+>")
_SITE_PACKAGES = re.compile(r"[^\s\"'`(]*/(?:site|dist)-packages/")


def is_cell(filename: str) -> bool:
    return bool(_CELL.search(filename))


@cache
def is_library(filename: str) -> bool:
    """Whether this is the code of a package, of Python or of this project, and not the user's."""
    parts = ("-packages/", sysconfig.get_path("stdlib"), "compile_cookbook/", "ipykernel_")
    is_from_inductor = re.search(r"/c[a-z2-7]{51}\.py$", filename) is not None
    is_generated = filename.startswith("<") or is_from_inductor
    return is_generated or any(part in filename for part in parts)


def is_torchs(filename: str) -> bool:
    """Return whether the file belongs to torch or to this project.

    A framework's file does not count, because a framework acts on the script's behalf.
    """
    return is_library(filename) and ("/torch/" in filename or "compile_cookbook/" in filename)


def current_line(frame: FrameType | None = None) -> str:
    """Return the innermost `file:line` of the user's code in this thread, or in `frame`'s.

    If the whole job is an installed package, this is the innermost line that is not torch's.
    """
    fallback = None
    for caller, line in traceback.walk_stack(frame or sys._getframe()):
        file = caller.f_code.co_filename
        if not is_library(file):
            return _place(file, line)
        if not (fallback or is_torchs(file)) and ("-packages/" in file or is_cell(file)):
            fallback = file, line
    return _place(*fallback) if fallback else "an unknown place"


@cache
def _place(file: str, line: int) -> str:
    return portable(f"{file}:{line}")


def users_line(text: str, *, innermost_first: bool = False) -> str | None:
    """Return the innermost `file:line` of the user's code in a traceback or a stack dump."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', text)
    own = [(file, line) for file, line in frames if not is_library(file)]
    return portable(":".join(own[0 if innermost_first else -1])) if own else None


def portable(text: str) -> str:
    """Shorten the paths in `text` to forms such as `torch/nn/module.py`, `train.py` or `<cell>`."""
    prefixes = {
        str(Path(__file__).parents[3]): "",
        sysconfig.get_path("purelib"): "",
        sysconfig.get_path("stdlib"): "",
        os.getcwd(): "",
        tempfile.gettempdir(): "$TMPDIR/",
        os.path.expanduser("~"): "~/",
    }
    text = _CELL.sub("<cell>", text)
    for prefix in sorted(prefixes, key=len, reverse=True):
        if prefix != "/":
            text = re.sub(rf"(?<![\w./-]){re.escape(prefix)}/", prefixes[prefix], text)
    return _SITE_PACKAGES.sub("", text)
