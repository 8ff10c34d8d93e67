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

INTERPRETER_PATH = tuple(sys.path)  # In a rank, before a task has added its sender's.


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
    function: bytes  # Unpickled only once `path` is in force, since it may import user modules.
    cwd: str
    path: list[str]
    cells: dict[str, list[str]]  # Source by file name, so that tracebacks can show it.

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
        with suppress(FileNotFoundError):  # On another node.
            os.chdir(self.cwd)
        sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        for name, lines in self.cells.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        gc.disable()  # This may import Dynamo or a framework.
        try:
            function = cloudpickle.loads(self.function)
        finally:
            gc.enable()
        if (torch := sys.modules.get("torch")) and torch.__version__ < "2.14":
            _show_cells_as_main()
        return function


def _show_cells_as_main() -> None:
    """Before 2.14, Dynamo looks for an inlined function's globals in the module that they name."""
    main = ModuleType("__main__")
    vars(main).update(vars(sys.modules["__main__"]))
    for found in gc.get_objects():
        if type(found) is FunctionType and is_cell(found.__code__.co_filename):
            vars(main).update((k, v) for k, v in found.__globals__.items() if k[:2] != "__")
            sys.modules["__main__"] = main
