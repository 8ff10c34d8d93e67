"""What a run wrote, read from its layer after it has ended."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from .layer import Layer

_MARK = "\1"  # See native/view.c.
# What tempfile, multiprocessing, torch and Ray would have removed, had the script reached its end.
_TEMPORARY = re.compile(r"tmp\w{8}(\..*)?|pymp-.*|torch-shm-dir-.*|torchelastic_.*|ray")


@dataclass
class Written:
    new: dict[Path, Path] = field(default_factory=dict)  # From the job's path to the layer's copy.
    changed: set[Path] = field(default_factory=set)  # These exist, and were changed or removed.


def _is_temporary(path: Path) -> bool:
    in_tmpdir = path.parent == Path(tempfile.gettempdir()).resolve()
    return path.name == "__pycache__" or bool(in_tmpdir and _TEMPORARY.fullmatch(path.name))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _replaces_the_real_folder(copy: Path) -> bool:
    return (copy / _MARK).is_symlink() or "user.overlay.opaque" in os.listxattr(copy)


def _has_content(copy: Path) -> bool:
    """Marks, an overlay's whiteouts, sockets and pipes have none."""
    return not os.readlink(copy).startswith(_MARK) if copy.is_symlink() else copy.is_file()


def _collect(upper: Path, real: Path, found: Written) -> None:
    for copy in sorted(upper.iterdir()):
        path = real / copy.name
        if copy.name.startswith(_MARK) or _is_temporary(path):
            continue
        if _is_folder(copy):
            copy.chmod(copy.stat().st_mode | 0o700)
            if not os.path.lexists(path):
                found.new |= {} if any(copy.iterdir()) else {path: copy}
            elif not _is_folder(path) or _replaces_the_real_folder(copy):
                found.changed.add(path)
            _collect(copy, path, found)
        elif os.path.lexists(path):
            found.changed.add(path)
        elif _has_content(copy):
            found.new[path] = copy


def written_by(layer: Layer) -> Written:
    found, in_memory = Written(), Written()
    for real, upper in [*layer.overlay.layers().items(), (Path("/"), layer.upper)]:
        _collect(upper, real, found)
    if layer.memory.is_dir():  # What is new there is nearly all the ranks' shared memory.
        _collect(layer.memory, Path("/dev/shm"), in_memory)
    return Written(found.new, found.changed | in_memory.changed)


def move_new_files(written: Written, cwd: Path, folder: Path) -> None:
    """Under their paths from the working directory. Others go under `outside`, by full path."""
    for path, copy in written.new.items():
        inside = path.is_relative_to(cwd)
        target = folder / (path.relative_to(cwd) if inside else f"outside{path}")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(copy, target)
