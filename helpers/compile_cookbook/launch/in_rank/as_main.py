"""Running a user's script in this process."""

import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from ..task import INTERPRETER_PATH


def run_module_as_main(argv: list[str]) -> None:
    """Run the module `argv[0]` as `python -m package.train` would."""
    sys.argv = list(argv)
    sys.path[:] = [os.getcwd(), *INTERPRETER_PATH]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if ending.code:
            raise


def run_as_main(path: Path, argv: list[str]) -> None:
    """Run the script as `python train.py` would.

    runpy cannot do that, because it sets `sys.argv[0]` and `__file__` to the same value.
    """
    sys.argv = list(argv)
    sys.path[:] = [str(path.resolve().parent), *INTERPRETER_PATH]
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as ending:
        if ending.code:
            raise
