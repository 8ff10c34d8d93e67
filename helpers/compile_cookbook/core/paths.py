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
