"""This module finds the tensors that a call can reach, under names that are equal in all runs."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..core import torch_private
from ..core.system.paths import is_torchs
from .model import structure

_MOST_OBJECTS = 20_000
_DEEPEST = 6
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# A data set, a logger or the trainer itself would lead the search through the whole program.
_DEAD_ENDS = (Optimizer, ModuleType, type, str, bytes, int, float, type(None))


def owner_of(target: Any) -> Any:
    """Return the module if `target` only calls one, and otherwise the innermost function."""
    for _ in range(_DEEPEST):
        if isinstance(target, nn.Module):
            break
        calls_a_module = isinstance(getattr(target, "__self__", None), nn.Module)
        if calls_a_module and target.__name__ in ("forward", "_call_impl", "_wrapped_call_impl"):
            return target.__self__
        if isinstance(target, FunctionType):
            target = vars(target).get("__wrapped__", target)
    return target


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the free variables and the globals that a function names."""
    code = function.__code__
    if "__wrapped__" in vars(function):
        yield "", vars(function)["__wrapped__"]
    elif not is_torchs(code.co_filename):
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
        yield from (
            (n, function.__globals__[n]) for n in code.co_names if n in function.__globals__
        )


def _state(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield what a checkpoint of the module would hold, and its lists of tensors.

    Other tensor attributes are caches, which compiled code may rightly leave alone.
    """
    yield from structure.parameters(module).items()
    yield from structure.buffers(module, saved_only=True).items()
    for name, value in vars(module).items():
        if name not in _MODULE_INTERNALS and type(value) in (list, dict):
            yield name, value


def _children(path: str, value: Any, *, into_code: bool) -> Iterator[tuple[str, Any]]:
    kind = type(value)  # `isinstance` would make a lazy proxy object load its target.
    if issubclass(kind, dict):
        # Another kind of key, such as a parameter or its id, is different in each run.
        keys = (key if type(key) is str else index for index, key in enumerate(value))
        yield from zip((f"{path}[{key!r}]" for key in keys), dict.values(value), strict=False)
    elif issubclass(kind, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif issubclass(kind, nn.Module):
        if into_code and torch_private.is_constructed(value):
            yield from ((f"{path}.{name}", item) for name, item in _state(value))
    elif kind is FunctionType:
        yield from _variables(value) if into_code else ()
    elif kind is MethodType:
        yield from [("self", value.__self__), ("", value.__func__)] if into_code else ()
    elif kind is functools.partial:
        yield from [("", value.func), ("args", value.args), ("keywords", value.keywords)]
    elif kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")
        yield from ((f"{path}.{name}", item) for name, item in list(attributes.items()))


def tensors_in(roots: Mapping[str, Any], *, into_code: bool = False) -> dict[str, Tensor]:
    """Return the tensors in the containers and objects of `roots`, by the path to each.

    With `into_code`, the search also enters modules, and the variables that functions use.
    """
    found: dict[str, Tensor] = {}
    pending, seen = deque((path, value, 0) for path, value in roots.items()), set[int]()
    while pending:
        path, value, depth = pending.popleft()
        if issubclass(type(value), Tensor):
            found.setdefault(path, value)
        elif not (issubclass(type(value), _DEAD_ENDS) or id(value) in seen or depth == _DEEPEST):
            seen.add(id(value))
            room = max(0, _MOST_OBJECTS - len(seen) - len(found) - len(pending))
            children = itertools.islice(_children(path, value, into_code=into_code), room)
            pending += ((name, child, depth + 1) for name, child in children)
    return found
