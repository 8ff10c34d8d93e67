"""The first code of each Python process under a check. It is copied into the run's folder.

It needs only the standard library, since the interpreter may be of another environment.
"""

import importlib.abc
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


class _AfterTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if name == "torch" and not (spec and spec.origin):  # An editable install has its finder.
            others = (one.find_spec(name, path) for one in sys.meta_path if one is not self)
            spec = next(filter(None, others), None)
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                sys.meta_path.remove(self)
                execute(module)
                _guarded(_attach)

            spec.loader.exec_module = exec_module
        return spec


def _attach() -> None:
    importlib.import_module("compile_cookbook.script.process").attach(_FOLDER)


def _start() -> None:
    run = json.loads((_FOLDER / "run.json").read_bytes())
    spec: Any = importlib.util.spec_from_file_location("compile_cookbook", run["package"])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("compile_cookbook.script.attach.files").protect(run)
    sys.meta_path.insert(0, _AfterTorch())


def _next_sitecustomize() -> None:
    rest = [entry for entry in sys.path if Path(entry) != _FOLDER]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "compile_cookbook" not in sys.modules:
    _guarded(_start)
if __name__ == "sitecustomize":
    _next_sitecustomize()
