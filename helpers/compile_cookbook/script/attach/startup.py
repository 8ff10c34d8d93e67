"""The first code of each Python process under a check. It is copied into the run's folder.

It needs only the standard library, since the interpreter may be of another environment.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent


def _guarded(action: Callable[[], object]) -> None:
    """A process that cannot be watched must not go on, or it would train unprotected."""
    try:
        action()
    except Exception:
        (_FOLDER / "failed").write_text(f"{sys.executable}: {traceback.format_exc(limit=0)}")
        traceback.print_exc()
        Path(json.loads((_FOLDER / "run.json").read_bytes())["stop"]).touch()
        os._exit(1)


def _attach() -> None:
    importlib.import_module("compile_cookbook.script.attach.process").attach(_FOLDER)


def _start_again_in_the_sandbox(variables: dict[str, str]) -> None:
    """A launcher may pass on only some variables, as DeepSpeed's does with PYTHONPATH."""
    if all(os.environ.get(name) == value for name, value in variables.items()):
        raise RuntimeError("This interpreter did not load the sandbox's library from LD_PRELOAD.")
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def _start() -> None:
    run = json.loads((_FOLDER / "run.json").read_bytes())
    spec: Any = importlib.util.spec_from_file_location("compile_cookbook", run["package"])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    adapters = importlib.import_module("compile_cookbook.sandbox.adapters")
    if run["variables"] and not adapters.is_in_sandbox():
        _start_again_in_the_sandbox(run["variables"])
    copies = run["copies_mapped_files"]
    adapters.install(Path(run["layer"]), Path(run["stop"]), copies_mapped_files=copies)
    adapters.when_imported("torch", lambda _: _guarded(_attach))


def _next_sitecustomize() -> None:
    rest = [entry for entry in sys.path if Path(entry) != _FOLDER]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "compile_cookbook" not in sys.modules:
    _guarded(_start)
if __name__ == "sitecustomize":
    _next_sitecustomize()
