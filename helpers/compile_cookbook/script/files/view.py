"""The files as one run sees them, where no overlay is mounted.

New files are made for real, so that native code and other programs find them, and are noted so
that they can be taken away again. An existing file is never touched: a write goes to a shadow
copy, and a removal leaves a mark. All of this is on disk, and so is shared by the ranks.
"""

import errno
import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Mark = Literal["new", "changed", "gone", "dated", "rendezvous", "remade"]
_MOST_LINKS = 40


def inside(path: str, folders: tuple[str, ...]) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def _is_device(path: str) -> bool:
    return inside(path, ("/dev", "/proc", "/sys")) and not inside(path, ("/dev/shm",))


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


@dataclass(frozen=True)
class View:
    """Its methods take absolute paths, and must run with the patches suspended."""

    directory: Path
    unguarded: tuple[str, ...] = ()  # Under an overlay, or meant to be written.

    def _file(self, kind: str, path: str) -> str:
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
        return f"{self.directory}/{kind}.{digest}{os.path.splitext(path)[1][:20]}"

    def mark(self, kind: Mark, path: str) -> None:
        with suppress(FileExistsError):
            os.symlink(path, self._file(kind, path))
        if kind in ("changed", "gone"):
            Path(self.directory, "differs").touch()

    def has(self, kind: Mark, path: str) -> bool:
        return os.path.islink(self._file(kind, path))

    def marked(self, kind: Mark) -> Iterator[Path]:
        return (link.readlink() for link in self.directory.glob(f"{kind}.*"))

    def differs(self) -> bool:
        """Whether the run sees anything other than what is on disk."""
        return os.access(f"{self.directory}/differs", os.F_OK)

    def locate(self, path: str, *, follow: bool = True) -> str:
        """`os.path.realpath`, through the links that this run has replaced or removed."""
        found, parts, links = "/", path.split("/")[::-1], 0
        while parts:
            found = os.path.normpath(os.path.join(found, parts.pop()))
            if _is_device(found) and found != "/dev":
                return os.path.join(found, *reversed(parts))
            if (follow or any(parts)) and os.path.islink(actual := self.to_read(found)):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                target = os.path.join(os.path.dirname(found), os.readlink(actual))
                found, parts = "/", parts + target.split("/")[::-1]
            elif any(parts) and self.has("gone", found):
                raise _error(errno.ENOENT, path)
        return found

    def is_free(self, path: str) -> bool:
        """Whether nothing that existed before the run can be harmed there."""
        if inside(path, self.unguarded) or _is_device(path):
            return True
        return any(self.has("new", str(part)) for part in (path, *Path(path).parents))

    def is_users(self, path: str) -> bool:
        """Whether this existed before the run. Another rank marks a file before it makes it."""
        return os.path.lexists(path) and not self.is_free(path)

    def to_read(self, path: str) -> str:
        """Where the content is. For a file that was removed, nothing is there."""
        shadow = self._file("shadow", path)
        return shadow if os.path.lexists(shadow) or self.has("gone", path) else path

    def to_create(self, path: str) -> str:
        """Where to make something that must not exist yet."""
        if os.path.lexists(actual := self.to_read(path)):
            return actual
        if actual != path:
            self._revive(path)
        elif not self.is_free(path):
            self.mark("new", path)
        return actual

    def to_write(self, path: str, *, keep: bool) -> str:
        """Where to write. `keep` says that the present content is needed there."""
        if (actual := self.to_create(path)) != path or not self.is_users(path):
            return actual
        if not stat.S_ISREG(os.lstat(path).st_mode) or not os.access(path, os.W_OK):
            return path  # A pipe, or what will refuse the write.
        shadow, partial = self._file("shadow", path), f"{self.directory}/{uuid.uuid4().hex}"
        shutil.copy(path, partial) if keep else Path(partial).touch()
        self.mark("changed", path)
        with suppress(FileExistsError):  # Another rank was first.
            os.link(partial, shadow)
        os.unlink(partial)
        return shadow

    def _revive(self, path: str) -> None:
        self.mark("changed", path)
        if os.path.isdir(path) and not os.path.islink(path):
            return  # A file in a folder's place: the mark goes on hiding what the folder has.
        Path(self._file("gone", path)).unlink(missing_ok=True)

    def names(self, folder: str) -> list[str]:
        return [name for name in os.listdir(self.to_read(folder)) if self.shows(folder, name)]

    def shows(self, folder: str, name: str) -> bool:
        return os.path.lexists(self.to_read(os.path.join(folder, name)))

    def is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(os.lstat(self.to_read(path)).st_mode)

    def make_folder(self, path: str, mode: int) -> None:
        if self.has("gone", path) and os.path.isdir(path) and not os.path.islink(path):
            Path(self._file("gone", path)).unlink(missing_ok=True)  # Its content stays hidden.
            self.mark("remade", path)
        elif self.has("gone", path):
            raise PermissionError(errno.EPERM, "the check cannot put a folder in its place", path)
        else:
            os.mkdir(self.to_create(path), mode)

    def remove(self, path: str, *, folder: bool) -> None:
        if not os.path.lexists(actual := self.to_read(path)):
            raise _error(errno.ENOENT, path)
        if actual != path or not self.is_users(path):
            os.rmdir(actual) if folder else os.unlink(actual)
        elif self.is_folder(path) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        elif folder and self.names(path):
            raise _error(errno.ENOTEMPTY, path)
        if self.is_users(path):
            self.mark("gone", path)

    def rename(self, source: str, target: str) -> None:
        is_folder = self.is_folder(source)
        if source == target:
            return
        if not (self.is_users(source) or self.is_users(target)):
            try:
                return os.replace(source, self.to_create(target))
            except OSError as error:
                if error.errno != errno.EXDEV:  # An overlay is a device, and renames no folder.
                    raise
        if inside(target, (source,)):
            raise _error(errno.EINVAL, target)
        if is_folder:
            if os.path.lexists(self.to_read(target)):
                self.remove(target, folder=True)
            self.make_folder(target, 0o777)
            for name in self.names(source):
                self.rename(os.path.join(source, name), os.path.join(target, name))
        else:
            self._replace(self.to_read(source), target)
        self.remove(source, folder=is_folder)

    def _replace(self, content: str, target: str) -> None:
        """At once, so that another rank reads either the old content or the new."""
        if os.path.lexists(self.to_read(target)) and self.is_folder(target):
            raise _error(errno.EISDIR, target)
        users = self.is_users(target)
        actual = self._file("shadow", target) if users else self.to_create(target)
        partial = os.path.join(os.path.dirname(actual), f".{uuid.uuid4().hex}")
        shutil.copy(content, partial, follow_symlinks=False)
        os.replace(partial, actual)
        if users:
            self._revive(target)
