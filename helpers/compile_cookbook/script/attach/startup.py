"""The code that each Python process of a checked job runs first.

This file is copied into the run's folder. It imports only the standard library at the top, because
the interpreter may belong to another environment.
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
    """Run `action`, and stop the whole run if it fails.

    A process that cannot be watched must not go on, because it would train outside the sandbox.
    """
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
    """Restart this interpreter with the sandbox's environment variables.

    They can be missing because a launcher may pass on only some variables. DeepSpeed's launcher
    passes on PYTHONPATH, for example, but not LD_PRELOAD.
    """
    if all(os.environ.get(name) == value for name, value in variables.items()):
        raise RuntimeError("This interpreter did not load the sandbox's library from LD_PRELOAD.")
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def _start() -> None:
    """Import this package by its path, enter the sandbox, and attach once torch is imported."""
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
    """Run the `sitecustomize` module that this file hides, if there is one."""
    rest = [entry for entry in sys.path if Path(entry) != _FOLDER]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "compile_cookbook" not in sys.modules:
    _guarded(_start)
if __name__ == "sitecustomize":
    _next_sitecustomize()
