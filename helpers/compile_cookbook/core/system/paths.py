"""Taking this machine's directories out of text that is going to be published."""

import os
import re
import sysconfig
import tempfile
from pathlib import Path

_CELL = re.compile(r"[^\s\"'`(]*ipykernel_\d+/\d+\.py|<ipython-input-[\w-]+>")
_SITE_PACKAGES = re.compile(r"[^\s\"'`(]*/(?:site|dist)-packages/")


def is_cell(filename: str) -> bool:
    return bool(_CELL.search(filename))


def is_library(filename: str) -> bool:
    """Whether this is the code of a package, of Python or of this project, and not the user's."""
    parts = ("-packages/", sysconfig.get_path("stdlib"), "compile_cookbook/", "ipykernel_")
    generated = filename.startswith("<") or re.search(
        r"/c[a-z2-7]{51}\.py$", filename
    )  # Inductor's.
    return bool(generated) or any(part in filename for part in parts)


def is_torchs(filename: str) -> bool:
    """Or this project's. A framework's code is the script's business as much as its own."""
    return is_library(filename) and ("/torch/" in filename or "compile_cookbook/" in filename)


def users_line(text: str, *, innermost_first: bool = False) -> str | None:
    """The innermost `file:line` of the user's own, in a traceback or a stack dump."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', text)
    own = [(file, line) for file, line in frames if not is_library(file)]
    return portable(":".join(own[0 if innermost_first else -1])) if own else None


def portable(text: str) -> str:
    """`text` with paths made relative: `torch/nn/module.py`, `train.py`, `<cell>`."""
    prefixes = {
        str(Path(__file__).parents[2]): "",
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
