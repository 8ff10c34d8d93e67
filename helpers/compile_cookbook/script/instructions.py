"""What the processes of one run are told, through a folder that they all can read."""

import json
import os
import pickle
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ..core.recording import Event
from ..core.spec import RunSpec
from ..sandbox.layer import Layer
from .request import ScriptRequest

STARTUP = "COMPILE_COOKBOOK_ATTACH"  # startup.pth has this name too.
# Set by a rank for its children: "alone" until it has a process group, and then "grouped".
PARENT = "COMPILE_COOKBOOK_PARENT_RANK"


@dataclass(frozen=True)
class RunInstructions:
    request: ScriptRequest
    spec: RunSpec
    records: Path  # The folder of the run's Store.
    followed: Path | None  # That of the run which it follows.
    layer: Layer
    launch: Path  # The launch's directory.
    deadline: float

    @property
    def folder(self) -> Path:
        return self.records / "attach"

    def write(self) -> None:
        self.folder.mkdir()
        shutil.copy(
            Path(__file__).parent / "attach" / "startup.py", self.folder / "sitecustomize.py"
        )
        (self.folder / "instructions").write_bytes(pickle.dumps(self))
        run = {
            "package": str(Path(__file__).parents[1] / "__init__.py"),
            "layer": str(self.layer.directory),
            "variables": self.layer.variables() if self.layer.library else {},
            "copies_mapped_files": self.layer.copies_mapped_files,
            "stop": str(self.launch / "stop"),
        }
        (self.folder / "run.json").write_text(json.dumps(run))

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(self.folder), environment.get("PYTHONPATH")]))
        return {STARTUP: str(self.folder / "sitecustomize.py"), "PYTHONPATH": path}

    def end_run(self, why: Event) -> NoReturn:
        """On a rank: the script must be started in another way."""
        (self.records / f"{why}.event").touch()
        (self.launch / "stop").touch()
        os._exit(1)

    def problem(self) -> str | None:
        """Why some process could not be watched."""
        return file.read_text().strip() if (file := self.folder / "failed").exists() else None
