"""Scratch directories.

Each is named after the process that owns it, so that another process can remove it if the owner is
killed.
"""

import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

# A command sets this variable for a notebook kernel that it may have to kill.
OWNER = "COMPILE_COOKBOOK_OWNER"

_own = secrets.token_hex(4)  # A process number alone repeats in containers that share TMPDIR.


def owner() -> str:
    return f"{os.environ.get(OWNER, _own)}-{os.getpid()}"


def make(within: Path | None = None) -> Path:
    return Path(tempfile.mkdtemp(prefix=f"compile-cookbook-{owner()}-", dir=within))


def in_memory(path: Path) -> Path:
    """The folder in /dev/shm that belongs to a scratch directory. The sandbox makes it."""
    return Path("/dev/shm", f"{path.name}-memory")


def remove_with_memory(path: Path) -> None:
    remove(in_memory(path))
    remove(path)


def remove(path: Path) -> None:
    """Remove a directory tree, even if it has folders with no permissions.

    The work folder of an overlay mount is such a folder, and a script may make others.
    """
    for parent, folders, _ in os.walk(path):
        for folder in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)


def remove_all(name: str) -> None:
    """Remove an owner's scratch directories. `name` is from `owner()`, or is the value of OWNER."""
    for path in Path(tempfile.gettempdir()).glob(f"compile-cookbook-{name}-*"):
        remove_with_memory(path)
