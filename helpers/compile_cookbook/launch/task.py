"""Carrying a function from a notebook cell to another process."""

import gc
import io
import linecache
import marshal
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ..core.errors import UsageError
from ..core.system.paths import is_cell

# This is `sys.path` as it was before `Task.unpack` added the directories of the task's sender.
INTERPRETER_PATH = tuple(sys.path)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's config modules and `torch.backends.cudnn` are instances of a subclass of the
        # module type, which cloudpickle does not know. Any cell that names one would fail.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return pkgutil.resolve_name, (value.__name__,)
        # cloudpickle erases the file name, which tracebacks and graph breaks need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


@dataclass(frozen=True)
class Task:
    """A pickled function, with the paths and notebook cells that another process needs for it."""

    # It is unpickled only after `path` has been applied, since it may import the user's modules.
    function: bytes
    cwd: str
    path: list[str]
    # This holds the source of each notebook cell by file name, so that tracebacks can show it.
    cells: dict[str, list[str]]

    @classmethod
    def of(cls, function: Callable[..., object]) -> "Task":
        buffer = io.BytesIO()
        try:
            _Pickler(buffer).dump(function)
        except Exception as error:
            raise UsageError(
                f"The function cannot be sent to the ranks, because something that it uses cannot "
                f"be pickled ({error}). Create that object inside the function."
            ) from error
        cells = {
            name: entry[2]
            for name, entry in list(linecache.cache.items())
            if is_cell(name) and len(entry) == 4
        }
        return cls(buffer.getvalue(), os.getcwd(), [*sys.path, os.getcwd()], cells)

    def unpack(self) -> Callable[..., object]:
        """Apply the sender's working directory and `sys.path` here, and return the function."""
        with suppress(FileNotFoundError):  # The directory may not exist on another node.
            os.chdir(self.cwd)
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        for name, lines in self.cells.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        # Unpickling may import Dynamo or a framework, which is faster without garbage collection.
        gc.disable()
        try:
            function = cloudpickle.loads(self.function)
        finally:
            gc.enable()
        if (torch := sys.modules.get("torch")) and torch.__version__ < "2.14":
            _show_cells_as_main()
        return function


def _show_cells_as_main() -> None:
    """Copy the globals of the functions from notebook cells into `__main__`.

    Before torch 2.14, Dynamo looks for an inlined function's globals in the module that their
    `__name__` names, which for a cell is `__main__`. This can go once 2.14 is the oldest supported
    version.
    """
    main = ModuleType("__main__")
    vars(main).update(vars(sys.modules["__main__"]))
    for found in gc.get_objects():
        if type(found) is FunctionType and is_cell(found.__code__.co_filename):
            for name, value in list(found.__globals__.items()):
                if not name.startswith("__"):
                    vars(main)[name] = value
            sys.modules["__main__"] = main
