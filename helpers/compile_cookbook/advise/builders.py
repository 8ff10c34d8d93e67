"""This module runs on a rank, and finds the statement of the user's code that builds each model.

While a module is being made, each of the user's statements on the stack is followed to its end.
If it has then assigned a module, that statement is a place after which the module can be compiled.
"""

import ast
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn

from ..core import patches
from ..core.placements import Blocks, Site
from ..instrument.model.stack import repeated_blocks
from . import sites
from .source import Sources


@dataclass(frozen=True)
class Assignment:
    """After the statement at `site`, the expression `name` held `module` itself."""

    site: Site
    name: str
    module: weakref.ref[nn.Module]
    blocks: tuple[Blocks, ...]


def blocks_of(module: nn.Module, name: str) -> tuple[Blocks, ...]:
    return tuple(Blocks(*found) for found in repeated_blocks(module, name))


def _assigned(target: ast.expr) -> Iterator[str]:
    """Yield the expressions that an assignment sets, if they can be read again without a call."""
    if isinstance(target, ast.Tuple | ast.List):
        yield from (name for element in target.elts for name in _assigned(element))
    elif not any(isinstance(node, ast.Call | ast.Starred) for node in ast.walk(target)):
        yield ast.unparse(target)


def _is_a_modules_constructor(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)


class Builders:
    def __init__(self) -> None:
        self.assignments: list[Assignment] = []  # The innermost statement of a stack comes first.
        self._made: dict[int, tuple[weakref.ref[nn.Module], list[Site]]] = {}
        self._sources, self._followed = Sources(), set[FrameType]()
        self.is_on = True
        # A module that is copied or unpickled gets its state without a call of its constructor.
        for method in ("__init__", "__setstate__"):
            patches.around(nn.Module, method, patches.Layer.OBSERVER)(self._watched)

    def calls_that_made(self, module: nn.Module) -> list[Site]:
        """Return the user's calls that were in progress when it was made, innermost first."""
        made, calls = self._made.get(id(module), (lambda: None, []))
        return calls if made() is module else []

    def _watched(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not self.is_on:
            return
        frames = [frame for frame in sites.users_frames() if not _is_a_modules_constructor(frame)]
        calls = [sites.site_of(frame) for frame in frames]
        self._made[id(module)] = weakref.ref(module), calls
        for frame, call in zip(frames, calls, strict=True):
            if frame not in self._followed and call.file.endswith(".py"):
                self._follow(frame, call)

    def _follow(self, frame: FrameType, call: Site) -> None:
        statement = self._sources[call.file].statement_at(call)
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            return
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)

        def trace(frame: FrameType, event: str, argument: object) -> Any:
            if event == "line" and frame.f_lineno in lines:
                return trace
            if event != "exception":
                self._note(frame, call, [name for one in targets for name in _assigned(one)])
            frame.f_trace = None
            self._followed.remove(frame)
            if not self._followed:
                sys.settrace(None)
            return None

        self._followed.add(frame)
        frame.f_trace = trace
        sys.settrace(lambda *_: None)  # Python calls a frame's `f_trace` only while this is set.

    def _note(self, frame: FrameType, call: Site, names: list[str]) -> None:
        for name in names:
            with suppress(NameError, AttributeError, LookupError):
                value = eval(name, frame.f_globals, frame.f_locals)
                if isinstance(value, nn.Module):
                    found = Assignment(call, name, weakref.ref(value), blocks_of(value, name))
                    self.assignments.append(found)
