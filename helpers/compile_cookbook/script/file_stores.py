"""Rendezvous files. torch removes one at a clean exit, which a stopped script never reaches.

Left in place, it would give the next run the addresses of ranks that have gone.
"""

import uuid
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..observe.store import Run


def note(run: Run) -> None:
    """On a rank: keep a link to each file that this run is the first to use."""
    original = dist.FileStore.__init__

    def __init__(self: dist.FileStore, file_name: str, *args: Any, **kwargs: Any) -> None:
        path = Path(file_name).absolute()
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            run.directory.mkdir(exist_ok=True)
            (run.directory / f"store.{uuid.uuid4().hex}").symlink_to(path)
        original(self, file_name, *args, **kwargs)

    dist.FileStore.__init__ = __init__  # type: ignore[method-assign, assignment]


def remove(run: Run) -> None:
    """Once the ranks have gone."""
    for link in run.directory.glob("store.*"):
        if (path := link.readlink()).is_file():
            path.unlink()
