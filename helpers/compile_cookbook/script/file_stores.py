"""Rendezvous files. torch removes one at a clean exit, which a stopped script never reaches.

Left in place, it would give the next run the addresses of ranks that have gone.
"""

import uuid
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..core.store import Store


def note(store: Store) -> None:
    """On a rank: keep a link to each file that this run is the first to use."""
    original = dist.FileStore.__init__

    def __init__(self: dist.FileStore, file_name: str, *args: Any, **kwargs: Any) -> None:
        path = Path(file_name).absolute()
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            (store.directory / f"rendezvous.{uuid.uuid4().hex}").symlink_to(path)
        original(self, file_name, *args, **kwargs)

    dist.FileStore.__init__ = __init__  # type: ignore[method-assign, assignment]


def remove(store: Store) -> None:
    """After the run: remove the files that `note` linked to."""
    for link in store.directory.glob("rendezvous.*"):
        if (path := link.readlink()).is_file():
            path.unlink()
