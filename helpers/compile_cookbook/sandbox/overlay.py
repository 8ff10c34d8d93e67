"""Overlay mounts in a private namespace, which send every write of a launch to a scratch folder.

The kernel refuses an unprivileged overlay on a folder with a mount below it, so each folder that
has none gets its own: https://docs.kernel.org/filesystems/overlayfs.html
Whatever no overlay covers is made read-only.
"""

import ctypes
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from . import namespaces

_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
# No user's files, or sockets, which cannot be reached through an overlay.
_SYSTEM = {Path(name) for name in ("/dev", "/proc", "/sys", "/run")}


def _mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    mount = ctypes.CDLL(None, use_errno=True).mount
    texts = map(os.fsencode, (source, str(target), kind))
    if mount(*texts, ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))


def _set_read_only(target: Path, read_only: bool) -> None:
    """Mounts below `target` are made read-only with it, but not writable. Needs Linux 5.12."""
    set_and_clear = (ctypes.c_uint64 * 4)(read_only, not read_only)
    size = ctypes.c_size_t(ctypes.sizeof(set_and_clear))
    call = ctypes.CDLL(None, use_errno=True).syscall
    flags = _AT_RECURSIVE if read_only else 0
    if call(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(target), flags, set_and_clear, size):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))


def _handle(path: Path) -> str:
    """A name that still leads there once an overlay covers it, and that needs no escaping."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _folders(folder: Path, mounts: dict[Path, str]) -> Iterator[Path]:
    """The largest writable folders that have no mount below them."""
    if folder in _SYSTEM or mounts.get(folder) == "autofs":
        return
    with suppress(OSError):
        if any(folder in mount.parents for mount in mounts):
            with os.scandir(folder) as entries:
                inside = [Path(e.path) for e in entries if e.is_dir(follow_symlinks=False)]
            for child in sorted(inside):
                yield from _folders(child, mounts)
        elif not os.statvfs(folder).f_flag & os.ST_RDONLY:
            yield folder


@dataclass(frozen=True)
class Overlay:
    directory: Path  # It receives the writes, and lies inside one of `shared`.
    shared: tuple[Path, ...]  # Folders that are written for real.
    cwd: Path

    @property
    def substitutes(self) -> Path:
        """The files in this folder, under their full paths, hide the real ones."""
        return self.directory / "substitutes"

    def enter(self) -> bool:
        """Move this process into the namespace. Returns False if the machine does not allow it."""
        if not namespaces.allowed(self._try_one):
            return False
        self._unshare()
        mounts = {Path(m.mountpoint): m.fstype for m in psutil.disk_partitions(all=True)}
        # A disk may be mounted under /run/media, and a cluster's home folders by autofs.
        own = [
            m for m in mounts if m.is_relative_to("/run/media") or mounts.get(m.parent) == "autofs"
        ]
        folders = sorted({f for top in (Path("/"), *own) for f in _folders(top, mounts)})
        folders = [f for f in folders if not any(map(f.is_relative_to, self.shared))]
        shared = {path: _handle(path) for path in self.shared}
        options = {folder: self._prepare(folder, str(n)) for n, folder in enumerate(folders)}
        covered = {}
        for number, folder in enumerate(folders):
            with suppress(OSError):  # Some file systems cannot be a lower layer.
                _mount("overlay", folder, "overlay", options=options[folder])
                covered[str(folder)] = str(number)
        for path, handle in shared.items():
            _mount(handle, path, flags=_BIND | _RECURSIVE)
        _set_read_only(Path("/"), True)
        for folder in (*map(Path, covered), *self.shared, Path("/proc")):
            with suppress(OSError):  # It was read-only already, and is locked.
                _set_read_only(folder, False)
        (self.directory / "covered.json").write_text(json.dumps(covered))
        # The library looks for this file, which no process outside the namespace can see.
        (marker := self.directory / "namespace").mkdir()
        _mount("tmpfs", marker, "tmpfs")
        (marker / "inside").touch()
        return True

    def layers(self) -> dict[Path, Path]:
        """Each folder that was covered, and the folder that has what was written in it."""
        if not (file := self.directory / "covered.json").exists():
            return {}
        covered = json.loads(file.read_bytes())
        return {Path(folder): self.directory / name / "upper" for folder, name in covered.items()}

    def inherit(self, earlier: "Overlay") -> None:
        """Take over what was written in an earlier overlay. Call this before `enter`."""
        for folder, upper in earlier.layers().items():
            upper.rename(self._inherited(folder))

    def _inherited(self, folder: Path) -> Path:
        return self.directory / f"inherited-{hashlib.sha256(bytes(folder)).hexdigest()[:16]}"

    def _unshare(self) -> None:
        namespaces.unshare(namespaces.MOUNT)
        _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)

    def _try_one(self) -> None:
        self._unshare()
        (folder := self.directory / "empty").mkdir()
        _mount("overlay", folder, "overlay", options=self._prepare(folder, "trial"))
        _set_read_only(Path("/"), True)

    def _prepare(self, folder: Path, name: str) -> str:
        """Make the overlay's own folders, and return its options."""
        upper, work = self.directory / name / "upper", self.directory / name / "work"
        work.mkdir(parents=True)
        if (inherited := self._inherited(folder)).exists():
            inherited.rename(upper)
        if (substitutes := self.substitutes / folder.relative_to("/")).is_dir():
            shutil.copytree(substitutes, upper, dirs_exist_ok=True)
        # Without root, the kernel cannot copy up a folder of another owner on the way to a file.
        (upper / (self.cwd.relative_to(folder) if folder in self.cwd.parents else "")).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copymode(folder, upper)
        upper.chmod(upper.stat().st_mode | 0o700)
        # userxattr keeps whole files in the upper layer, and volatile saves a sync of its disk.
        return (
            f"lowerdir={_handle(folder)},upperdir={_handle(upper)},workdir={_handle(work)},"
            "userxattr,volatile,index=off"
        )
