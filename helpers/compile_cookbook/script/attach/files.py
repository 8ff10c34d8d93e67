"""Protecting files in a process that has only just started. This imports next to nothing."""

import json
import os
from pathlib import Path
from typing import Any

from ..files import patches
from ..files.view import View


def _is_overlay(folder: str) -> bool:
    return os.path.ismount(folder) and f" {folder} overlay " in Path("/proc/mounts").read_text()


def protect(run: dict[str, Any]) -> None:
    layer = Path(run["layer"])
    covered = json.loads(file.read_bytes()) if (file := layer / "covered.json").exists() else {}
    if covered and not any(map(_is_overlay, covered)):
        # On another node, or behind a daemon. It would see other files than its peers do.
        (layer / "left").touch()
        Path(run["stop"]).touch()
        os._exit(1)
    patches.install(View(layer / "view", (*run["shared"], *covered)), alone=not covered)
