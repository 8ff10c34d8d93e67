"""The layers of a check's runs, and the new files that stay at its end."""

import getpass
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ...core.paths import portable
from ...core.results import Files
from ...launch import scratch
from ...launch.overlay import Overlay
from .view import View

# What tempfile, multiprocessing and torch would have removed, had the script reached its end.
_TEMPORARY = re.compile(r"tmp\w{8}(\..*)?|pymp-.*|torch-shm-dir-.*|torchelastic_.*")
_IN_A_CACHE = re.compile(
    r"[a-z2-7]{2}|[\w-]{40,}|tmp\w{8}|py\d+_\w+"
    r"|aotautograd|fxgraph|locks|precompiled_headers|triton|cache|dynamo|bisect"
)


def _only_cache(folder: Path) -> bool:
    """A variable may name a folder that has much else in it, such as /scratch/$USER."""
    return all(_IN_A_CACHE.fullmatch(path.name) for path in folder.glob("*"))


def _caches() -> list[Path]:
    """The compilers' caches, which the runs share with the user's own launches."""
    user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": Path("~/.triton/cache"),
        "TORCH_EXTENSIONS_DIR": Path("~/.cache/torch_extensions"),
    }
    named = {name: Path(os.environ[name]) for name in defaults if os.environ.get(name)}
    found = [*(defaults.keys() - named.keys()), "TORCHINDUCTOR_CACHE_DIR"]  # For its headers.
    folders = [
        *filter(_only_cache, named.values()),
        *(defaults[name].expanduser() for name in found),
    ]
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    return sorted({folder.resolve() for folder in folders if folder.is_dir()})


@dataclass(frozen=True)
class Layer:
    """Where one run's writes go."""

    overlay: Overlay
    started: float = field(default_factory=time.time)

    def view(self) -> View:
        folders = (*self.overlay.shared, *self.overlay.layers())
        return View(self.overlay.directory / "view", tuple(map(str, folders)))

    @property
    def _aside(self) -> Path:
        return self.overlay.directory / "aside"

    def set_aside(self) -> None:
        """After the run, take away the new files that it made outside any overlay."""
        for path in sorted(self.view().marked("new")):
            self._move_aside(path)

    def _move_aside(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        target = self._aside / path.relative_to("/")
        if path.is_dir() and not path.is_symlink():
            target.mkdir(parents=True, exist_ok=True)
            for child in list(path.iterdir()):
                self._move_aside(child)
            with suppress(OSError):
                path.rmdir()
            return
        # Another program, such as mv, may have put a file of the user's into a new folder.
        status = path.lstat()
        if status.st_mtime >= self.started - 2 or self.view().has("dated", f"inode{status.st_ino}"):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)

    def discard(self) -> None:
        """Free the disk of what a run wrote, which may be whole checkpoints."""
        for folder in (*self.overlay.layers().values(), self._aside):
            scratch.remove(folder)

    def was_left(self) -> bool:
        """Whether some process of the run was outside its overlay."""
        return (self.overlay.directory / "left").exists()

    def protection(self) -> Literal["overlay", "python"]:
        covered = any(map(self.overlay.cwd.is_relative_to, self.overlay.layers()))
        patched = self.view().differs() or self._aside.exists()
        return "overlay" if covered and not patched else "python"

    def keep(self, *, new_files: bool) -> Files:
        """Put the run's new files in their places, if they are to stay."""
        view, layers = self.view(), self.overlay.layers()
        rendezvous, created = set(view.marked("rendezvous")), []
        spared = {*view.marked("changed"), *view.marked("gone")}
        dropped: list[str] = []
        remade = set(view.marked("remade"))
        for folder, written in [*layers.items(), (Path("/"), self._aside)]:
            for source, path in _differences(written, folder, remade):
                if "__pycache__" in path.parts or path in rendezvous or _is_temporary(path):
                    continue
                if os.path.lexists(path):
                    spared.add(path)
                elif not source.is_char_device() and new_files:
                    created += _put(source, path)
                elif not source.is_char_device():
                    dropped.append(portable(str(path)))
        return Files(
            protection=self.protection(),
            created=sorted(map(portable, created)),
            spared=sorted(portable(str(path)) for path in spared - rendezvous),
            dropped=dropped,
        )


def _is_temporary(path: Path) -> bool:
    folder = Path(tempfile.gettempdir()).resolve()
    return path.is_relative_to(folder / "ray") or bool(
        path.parent == folder and _TEMPORARY.fullmatch(path.name)
    )


def _is_opaque(folder: Path) -> bool:
    return sys.platform == "linux" and "user.overlay.opaque" in os.listxattr(folder)


def _differences(written: Path, folder: Path, remade: set[Path]) -> Iterator[tuple[Path, Path]]:
    """What a layer has, with its real place, down to where that is no existing folder.

    A folder that the run removed and made again counts as one, or two checkpoints would be mixed.
    """
    for source in sorted(written.iterdir()) if written.is_dir() else []:
        path = folder / source.name
        both = source.is_dir() and not source.is_symlink() and path.is_dir()
        if both and path not in remade and not _is_opaque(source):
            yield from _differences(source, path, remade)
        else:
            yield source, path


def _put(source: Path, path: Path) -> list[str]:
    """Move a new file or folder into place, and name its files. An empty folder names itself."""
    folder = source.is_dir() and not source.is_symlink()
    if not (folder or source.is_file() or source.is_symlink()):  # A socket or a pipe.
        return []
    files = [path / p.relative_to(source) for p in source.rglob("*") if not p.is_dir()] * folder
    shutil.move(source, path)
    return [str(file) for file in files] or [f"{path}{'/' * folder}"]


class Protection:
    def __init__(self, folder: Path, script: Path) -> None:
        self._scratch, self.cwd = folder.resolve(), Path.cwd().resolve()
        own = (self.cwd, script.resolve(), Path.home(), self._scratch)
        caches = (c for c in _caches() if not any(path.is_relative_to(c) for path in own))
        self._shared = (self._scratch, *dict.fromkeys(caches))

    def layer(self, name: str) -> Layer:
        (directory := self._scratch / "files" / name / "view").mkdir(parents=True)
        return Layer(Overlay(directory.parent, self._shared, self.cwd))
