"""Writing files so that no reader ever sees half of one."""

import itertools
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`, and remove any file left there afterwards."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes | memoryview) -> None:
    with staged(path) as temporary:
        temporary.write_bytes(data)
        os.replace(temporary, path)


def safe_stem(text: str) -> str:
    """Turn `text` into something that is safe to use as a file name."""
    return re.sub(r"[^\w.-]+", "_", text).strip(".")[:150]


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.stem}-{number}{path.suffix}")


def write_new(path: Path, data: bytes) -> Path:
    """Write to `path`, or to `stem-2.suffix` and so on if it is taken. Nothing is overwritten."""
    with staged(path) as temporary:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for candidate in _numbered(path):
            try:
                os.link(temporary, candidate)
            except FileExistsError:
                continue
            except OSError:  # FAT, and some network and FUSE mounts, have no hard links.
                if candidate.exists():
                    continue
                os.replace(temporary, candidate)
            return candidate
    raise AssertionError("unreachable")


def claim_stem(stem: str, later: Path, now: Path) -> str:
    """Return the first of `stem`, `stem-2` and so on for which neither of two files exists.

    In the names of `later` and `now`, `{}` stands for the stem. `now` is created at once, which
    keeps another process from claiming the same stem.
    """
    now.parent.mkdir(parents=True, exist_ok=True)
    for candidate in (path.stem for path in _numbered(Path(f"{stem}.x"))):
        if not later.with_name(later.name.format(candidate)).exists():
            with suppress(FileExistsError):
                now.with_name(now.name.format(candidate)).touch(exist_ok=False)
                return candidate
    raise AssertionError("unreachable")


def make_new_directory(path: Path) -> Path:
    """Create `path`, or `path-2` and so on if it is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for candidate in _numbered(path):
        try:
            candidate.mkdir()
        except FileExistsError:
            continue
        return candidate
    raise AssertionError("unreachable")
