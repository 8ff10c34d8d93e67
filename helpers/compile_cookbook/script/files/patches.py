"""Sending Python's file functions, `torch.save` and safetensors through a `View`."""

import errno
import functools
import importlib.util
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from .view import View

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OVERWRITE = os.O_CREAT | os.O_TRUNC
_READERS = ("stat", "lstat", "access", "readlink")
_state = threading.local()

# Given the original function and the caller's arguments.
Handler = Callable[..., Any]


@contextmanager
def _suspended() -> Iterator[None]:
    before, _state.suspended = getattr(_state, "suspended", False), True
    try:
        yield
    finally:
        _state.suspended = before


class _Patched:
    """Like the built-in function that it replaces, it does not bind as a method in a class."""

    def __init__(self, original: Callable[..., Any], handler: Handler) -> None:
        functools.update_wrapper(self, original)
        self._original, self._handler = original, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(_state, "suspended", False):
            return self._original(*args, **kwargs)
        return self._handler(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and bool(os.fspath(value))


def _folder_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


class _Handlers:
    def __init__(self, view: View) -> None:
        self.view = view

    def locate(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> str:
        text = os.fsdecode(path)
        if not os.path.isabs(text):
            text = os.path.join(os.getcwd() if dir_fd is None else _folder_of(dir_fd), text)
        return self.view.locate(text, follow=follow)

    def actual(self, path: Any, flags: int, dir_fd: int | None = None, follow: bool = True) -> Any:
        """What to open in place of `path`. It is `path` itself wherever that will do."""
        with _suspended():
            if not (_is_path(path) and (flags & _WRITES or self.view.differs())):
                return path
            found = self.locate(path, dir_fd, follow=follow)
            actual = self.view.to_read(found)
            if flags & os.O_CREAT and flags & os.O_EXCL:
                actual = self.view.to_create(found)
            elif flags & os.O_CREAT or (flags & _WRITES and os.path.lexists(actual)):
                actual = self.view.to_write(found, keep=not flags & os.O_TRUNC)
            return actual if self.view.differs() and not _leads_to(path, actual, dir_fd) else path

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        letters = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL}
        flags = sum(flag for letter, flag in (letters | {"+": os.O_RDWR}).items() if letter in mode)
        if kwargs.get("opener"):  # That calls os.open.
            return original(file, mode, *args, **kwargs)
        actual = self.actual(file, flags)
        with _suspended():
            return original(actual, mode, *args, **kwargs)

    def os_open(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        actual = self.actual(path, flags, kwargs.get("dir_fd"), not flags & os.O_NOFOLLOW)
        with _suspended():
            return original(actual, flags, *args, **kwargs)

    def read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", original.__name__ in ("stat", "access"))
        try:
            actual = self.actual(path, os.O_RDONLY, kwargs.get("dir_fd"), follow)
        except OSError:
            if original.__name__ == "access":
                return False
            raise
        return original(actual, *args, **kwargs)

    def list(self, original: Any, path: Any = ".") -> Any:
        with _suspended():
            if not self.view.differs():
                return original(path)
            folder = _folder_of(path) if isinstance(path, int) else self.locate(path or ".")
            if self.view.has("gone", folder):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            every = original(path if isinstance(path, int) or _leads_to(path, folder) else folder)
            shown = [
                e for e in every if self.view.shows(folder, os.fsdecode(getattr(e, "name", e)))
            ]
        return shown if original.__name__ == "listdir" else _Entries(shown)

    def truncate(self, original: Any, path: Any, length: int) -> None:
        original(self.actual(path, os.O_RDWR), length)

    def change_metadata(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """An existing file keeps its mode, owner and times."""
        with _suspended():
            if _is_path(path):
                follow = kwargs.get("follow_symlinks", True)
                found = self.locate(path, kwargs.get("dir_fd"), follow=follow)
                if self.view.is_users(path := self.view.to_read(found)):
                    return
                if original.__name__ == "utime":
                    self.view.mark("dated", f"inode{os.lstat(path).st_ino}")
            original(path, *args, **kwargs)

    @_suspended()
    def mkdir(self, original: Any, path: Any, mode: int = 0o777, *, dir_fd: Any = None) -> None:
        self.view.make_folder(self.locate(path, dir_fd, follow=False), mode)

    @_suspended()
    def remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        found = self.locate(path, dir_fd, follow=False)
        self.view.remove(found, folder=original.__name__ == "rmdir")

    @_suspended()
    def rename(self, original: Any, src: Any, dst: Any, **folders: Any) -> None:
        source = self.locate(src, folders.get("src_dir_fd"), follow=False)
        self.view.rename(source, self.locate(dst, folders.get("dst_dir_fd"), follow=False))

    def symlink(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        actual = self.actual(dst, os.O_CREAT | os.O_EXCL, kwargs.get("dir_fd"), follow=False)
        original(src, actual, *args, **kwargs)

    @_suspended()
    def link(self, original: Any, src: Any, dst: Any, **options: Any) -> None:
        """A write through a hard link would reach the existing file, so that one is copied."""
        source = self.locate(src, options.get("src_dir_fd"))
        target = self.locate(dst, options.get("dst_dir_fd"), follow=False)
        copy = self.view.is_users(source) or self.view.is_users(target)
        source, target = self.view.to_read(source), self.view.to_create(target)
        make = shutil.copy if copy and not os.path.lexists(target) else original
        make(source, target)

    def native(self, position: int, keyword: str, flags: int) -> Handler:
        """For a function that opens its argument in C++ or Rust."""

        def handler(original: Any, *args: Any, **kwargs: Any) -> Any:
            if keyword in kwargs:
                kwargs[keyword] = self.actual(kwargs[keyword], flags)
            elif len(args) > position:
                args = (*args[:position], self.actual(args[position], flags), *args[position + 1 :])
            return original(*args, **kwargs)

        return handler

    def database(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        named = os.fsdecode(database).startswith((":memory:", "file:"))
        actual = database if named else self.actual(database, os.O_RDWR | os.O_CREAT)
        return original(actual, *args, **kwargs)

    def refuse(self, event: str, args: tuple[Any, ...]) -> None:
        """An audit hook, for a write that gets round the patches, as `io.FileIO` does."""
        if event != "open" or getattr(_state, "suspended", False) or not args[2] & _WRITES:
            return
        by_opener = sys._getframe(1).f_code is _Handlers.open.__code__
        if not by_opener and self.actual(args[0], args[2]) is not args[0]:
            raise PermissionError(errno.EPERM, "the check keeps this file as it is", args[0])


def _leads_to(path: Any, actual: str, dir_fd: int | None = None) -> bool:
    folder = "" if dir_fd is None else _folder_of(dir_fd)
    return os.path.realpath(os.path.join(folder, os.fsdecode(path))) == actual


def _replace_everywhere(table: dict[Any, Handler]) -> None:
    """Modules that were imported earlier may have a function under a name of their own."""
    patched = {id(function): _Patched(function, handler) for function, handler in table.items()}
    for name, module in list(sys.modules.items()):
        if name not in ("posix", "_io") and isinstance(module, type(os)):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays lazy.
            names.update(
                {key: patched[id(v)] for key, v in list(names.items()) if id(v) in patched}
            )
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        able.update([patched[id(function)] for function in able if id(function) in patched])


def _patch_method(owner: type, name: str, handler: Handler) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: handler(original, *args, **kwargs))


_handlers: list[_Handlers] = []


def install(view: View, *, alone: bool) -> None:
    """For the rest of this process, and for those that it forks. `alone` is without an overlay."""
    handlers = _Handlers(view)
    of_os: dict[str, Handler] = {
        **dict.fromkeys(_READERS, handlers.read),
        **dict.fromkeys(("listdir", "scandir"), handlers.list),
        **dict.fromkeys(("chmod", "chown", "utime"), handlers.change_metadata),
        **dict.fromkeys(("remove", "unlink", "rmdir"), handlers.remove),
        **dict.fromkeys(("rename", "replace"), handlers.rename),
        **{name: getattr(handlers, name) for name in ("mkdir", "symlink", "link", "truncate")},
        "open": handlers.os_open,
    }
    table: dict[Any, Handler] = {getattr(os, name): handler for name, handler in of_os.items()}
    table[io.open] = handlers.open
    if importlib.util.find_spec("_sqlite3"):
        table[importlib.import_module("_sqlite3").connect] = handlers.database
    if importlib.util.find_spec("safetensors"):
        safetensors = importlib.import_module("safetensors")
        table[safetensors.serialize_file] = handlers.native(1, "filename", _OVERWRITE)
        if alone:  # It is a class, which a function cannot stand in for everywhere.
            table[safetensors.safe_open] = handlers.native(0, "filename", os.O_RDONLY)
    _replace_everywhere(table)
    sys.addaudithook(handlers.refuse)
    _handlers.append(handlers)


def install_for_torch() -> None:
    """After `install`, once torch is imported."""
    import torch
    import torch.distributed as dist

    (handlers,) = _handlers
    view, save = handlers.view, handlers.native(1, "f", _OVERWRITE)
    load = handlers.native(0, "f", os.O_RDONLY)
    _replace_everywhere(
        {torch.save: save, torch.export.save: save, torch.load: load, torch.export.load: load}
    )
    _patch_method(torch.jit.RecursiveScriptModule, "save", save)
    _patch_method(torch.jit.ScriptModule, "save", save)
    open_store = handlers.native(1, "file_name", os.O_CREAT)

    def file_store(original: Any, store: Any, file_name: str, *args: Any, **kwargs: Any) -> None:
        # torch removes the file at a clean exit, which a stopped script never reaches.
        with _suspended():
            view.mark("rendezvous", handlers.locate(file_name))
        open_store(original, store, file_name, *args, **kwargs)

    _patch_method(dist.FileStore, "__init__", file_store)
