"""Finding the writes that the kernel refused, in what a run printed.

The kernel does not tell us what it refused, but the program that was refused usually says so.
"""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from .layer import Layer

_REFUSED = re.compile(r"permission denied|read-only file system", re.IGNORECASE)
_MISSING = re.compile(r"no such file or directory", re.IGNORECASE)
_CERTAINLY_THE_KERNEL = re.compile(r"(os error|errno) (13|30)\b", re.IGNORECASE)
_CAUSE_IN_RUST = re.compile(r"\n\s*(Caused by:|cause:|[├╰]─▶)\s*", re.IGNORECASE)
_WORD = re.compile(r"""["'`‘]([^"'`’]+)["'`’]|([^\s:,"'`‘’()\[\]]+)""")  # noqa: RUF001
UNNAMED = "a file that its error does not name"


def _paths_in(line: str, cwd: Path) -> Iterator[Path]:
    """The last comes first, since a message usually starts with the name of its program."""
    for quoted, plain in reversed(_WORD.findall(line)):
        word = quoted or plain
        if "\0" in word or "://" in line:
            continue
        if re.search(r"/|\.[A-Za-z]\w*$", word) or os.path.lexists(cwd / word):
            yield Path(os.path.normpath(cwd / word))


def _user_may_write(path: Path) -> bool:
    return os.access(next(filter(os.path.exists, (path, *path.parents))), os.W_OK)


def refused_writes(layer: Layer, output: str, new: Collection[Path]) -> list[str]:
    """Those that a plain launch would have been allowed. `new` has the files that the run made."""
    if not (layer.library and layer.is_enforced):
        return []
    also_refused = {Path(name).name for name in layer.recorded("no_permission")}
    # ctypes and Triton run ldconfig, which is static on most systems and writes nothing for them.
    programs = {Path(name).name for name in layer.recorded("static_program")} - {"ldconfig"}
    found = []
    # A program in Rust may rename a file with a raw system call, and name it a line earlier.
    for line in dict.fromkeys(_CAUSE_IN_RUST.sub(" ", output).splitlines()):
        bypasses_library = programs or ("(os error 2)" in line and not layer.had_overlay)
        if _REFUSED.search(line):
            paths = [path for path in _paths_in(line, layer.cwd) if path.name not in programs]
            if paths and _user_may_write(paths[0]) and paths[0].name not in also_refused:
                found.append(str(paths[0]))
            elif not (paths or also_refused) and _CERTAINLY_THE_KERNEL.search(line):
                found.append(UNNAMED)
        elif bypasses_library and _MISSING.search(line):
            # Such a program does not see a folder that only the library's view has.
            unseen = {folder for path in new for folder in (path, *path.parents)}
            for path in _paths_in(line, layer.cwd):
                if any(one in unseen and not os.path.lexists(one) for one in (path, path.parent)):
                    found.append(str(path))
    return list(dict.fromkeys(found))
