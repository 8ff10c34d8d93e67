"""The instructions that every process of a run reads from a shared folder."""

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

STARTUP = "COMPILE_COOKBOOK_ATTACH"  # attach/startup.pth spells out this name too.
# A rank sets this variable for its child processes. The value is "alone" until the rank has joined
# a process group, and "grouped" after that.
PARENT = "COMPILE_COOKBOOK_PARENT_RANK"


@dataclass(frozen=True)
class RunInstructions:
    request: ScriptRequest
    spec: RunSpec
    records: Path  # The folder of this run's Store.
    followed: Path | None  # The Store folder of the run that this run follows, if any.
    layer: Layer
    launch: Path  # The launch's directory.
    deadline: float

    @property
    def folder(self) -> Path:
        return self.records / "attach"

    def write(self) -> None:
        """Write the instructions, and the start-up code that each Python process runs first."""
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
        """Return the environment variables that make a new interpreter run the start-up code."""
        path = os.pathsep.join(filter(None, [str(self.folder), environment.get("PYTHONPATH")]))
        return {STARTUP: str(self.folder / "sitecustomize.py"), "PYTHONPATH": path}

    def end_run(self, why: Event) -> NoReturn:
        """End the run from inside a rank, because the script must be started in another way."""
        (self.records / f"{why}.event").touch()
        (self.launch / "stop").touch()
        os._exit(1)

    def problem(self) -> str | None:
        """Return why a process of the run could not be watched, or None if all could be."""
        return file.read_text().strip() if (file := self.folder / "failed").exists() else None
