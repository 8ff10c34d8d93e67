"""Copying a scratch directory to and from nodes that do not share it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...core.system.files import write_atomic
from ..protocol import LAUNCHER


class Mirror:
    """One copy of the directory. It remembers what the other copies already have."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._known: dict[str, tuple[int, int]] = {}

    def _files(self, directory: Path) -> Iterator[Path]:
        for path in directory.iterdir():
            # A file whose name starts with a dot is still being written, and the launcher's files
            # are only needed on its own node.
            if path.name.startswith(".") or path.name == LAUNCHER:
                continue
            yield from self._files(path) if path.is_dir() else [path]

    def _is_new(self, name: str) -> bool:
        """Return whether the file has changed since the last call, and remember its state."""
        status = (self.root / name).stat()
        before, self._known[name] = self._known.get(name), (status.st_mtime_ns, status.st_size)
        return before != self._known[name]

    def changes(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the content of each file that is new or has changed."""
        # If a file disappears meanwhile, the next call picks up whatever replaced it.
        with suppress(FileNotFoundError):
            for path in self._files(self.root):
                if self._is_new(name := str(path.relative_to(self.root))):
                    yield name, path.read_bytes()

    def receive(self, name: str, data: bytes) -> None:
        """Write a file that came from another copy. `changes` will not report it as new."""
        path = self.root / name
        if not path.resolve().is_relative_to(self.root.resolve()):
            raise ValueError(f"{name!r} lies outside the scratch directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, data)
        self._is_new(name)
