"""A sweep's folder records which cells have finished, so it can resume. See docs/sweeps.md."""

import fcntl
import hashlib
import json
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path

from ...core.errors import UsageError
from ...core.formats import serialize
from ...core.formats.timings import FOLDER
from ...core.settings import Settings
from ...core.system.files import make_new_directory, write_atomic
from ...report.result import Result, Timing
from ..cells import own_modules
from ..status import Status
from .grid import Cell


@dataclass
class Finished:
    """How one cell ended."""

    label: str
    recipe: str
    parameters: dict[str, object]
    status: int
    # This says what stopped the notebook, if its results do not.
    problem: str = ""
    timed_out_after: float | None = None
    seconds: float = 0.0
    # This path is relative to the sweep's folder. It is empty if the cell could not start.
    directory: str = ""
    # These are the names of the result files, in the order in which they were written.
    files: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        if self.timed_out_after:
            return "timed out"
        return {Status.PASSED: "passed", Status.NOT_JUDGED: "not judged"}.get(
            Status(self.status), "failed"
        )

    def results(self, root: Path) -> list[Result]:
        return [Result.load(root / self.directory / name) for name in self.files]

    def timings(self, root: Path) -> list[Timing]:
        paths = (root / self.directory).glob(f"{FOLDER}/*.json") if self.directory else []
        return [Timing.load(path) for path in sorted(paths)]


@dataclass
class _Listing:
    cells: list[Finished]


@cache
def _environment() -> str:
    """Hash Python's version, every installed package's version, and this package's code."""
    packages = sorted(f"{found.name}=={found.version}" for found in metadata.distributions())
    digest = hashlib.sha256(repr((platform.python_version(), sorted(set(packages)))).encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def fingerprint(cell: Cell, placed: Settings) -> str:
    """Hash everything that could change the cell's result.

    The outputs that are stored in the notebook cannot change it, so they are left out.
    """
    sources = ["".join(one["source"]) for one in json.loads(cell.recipe.path.read_bytes())["cells"]]
    module, is_users, _ = placed.model.partition(":")
    file = getattr(sys.modules.get(module), "__file__", None) if is_users else None
    files = [*own_modules(cell.recipe.path), *([Path(file)] if file else [])]
    code = [path.read_bytes() for path in files]
    parts = _environment(), cell.recipe.name, sources, asdict(placed), code, cell.keep_going
    return hashlib.sha256(repr((parts, cell.own_parameters)).encode()).hexdigest()[:16]


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other sweeps out of the folder. A killed process releases the lock."""
        (self.root / "finished").mkdir(parents=True, exist_ok=True)
        with (self.root / ".lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"Another sweep is writing to {self.root}. Wait for it, or give another --out."
                ) from None
            yield

    def new_directory(self, cell: Cell, key: str) -> Path:
        return make_new_directory(self.root / "cells" / f"{cell.recipe.name}-{key}")

    def store(self, key: str, finished: Finished) -> None:
        write_atomic(self.root / "finished" / f"{key}.json", serialize.dumps(finished).encode())

    def find(self, key: str) -> Finished | None:
        """Return a finished cell, or None if its record or one of its results is missing or
        damaged.
        """
        try:
            finished = serialize.load(Finished, self.root / "finished" / f"{key}.json", "a cell")
            finished.results(self.root)
        except (OSError, UsageError):
            return None
        return finished

    def store_listing(self, cells: list[Finished]) -> None:
        write_atomic(self.root / "summary.json", serialize.dumps(_Listing(cells)).encode())

    def listing(self) -> list[Finished]:
        """Return the cells of the grid that was last run in this folder."""
        try:
            return serialize.load(_Listing, self.root / "summary.json", "a sweep's summary").cells
        except OSError as error:
            raise UsageError(f"{self.root} is not the folder of a sweep: {error}") from error
