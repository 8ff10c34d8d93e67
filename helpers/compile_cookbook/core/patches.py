"""The registry through which every change to torch, a framework or the standard library is made.

Several parts of a check may patch the same function. Their order does not depend on which of them
was installed first, because each names the `Layer` that it belongs to.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from types import FrameType, ModuleType
from typing import Any


class Layer(IntEnum):
    """A call passes through the last layer first, and reaches the original function at the end."""

    ENVIRONMENT = auto()  # The sandbox, the launcher and the CUDA emulation patch here.
    CHANGE = auto()  # These patches make one run differ from another.
    OBSERVER = auto()  # It is outermost so that it sees each call as the job made it.


@dataclass
class _Target:
    """One patched attribute, with its original value and all of its patches."""

    owner: Any
    name: str
    original: Any
    is_static: bool
    aliases: list[Any] = field(default_factory=list)
    patches: list[tuple[Layer, Callable[[Any], Any]]] = field(default_factory=list)
    installed: Any = None

    def install(self) -> None:
        """Rebuild the attribute from the original value, applying the innermost layer first."""
        self.installed = self.original
        for _, make in sorted(self.patches, key=lambda patch: patch[0]):
            self.installed = make(self.installed)
        value = staticmethod(self.installed) if self.is_static else self.installed
        for holder in (self.owner, *self.aliases):
            if isinstance(holder, ModuleType):  # Some of torch's modules refuse setattr.
                vars(holder)[self.name] = value
            else:
                setattr(holder, self.name, value)


_targets: dict[tuple[int, str], _Target] = {}


def wrap(
    owner: Any, name: str, make: Callable[[Any], Any], layer: Layer, aliases: Iterable[Any] = ()
) -> None:
    """Put `make(original)` in place of `owner.name`. `make` may be called more than once.

    `aliases` are modules that may have imported the same object, and those that have get it too.
    """
    current, target = getattr(owner, name), _targets.get((id(owner), name))
    if target is None or target.installed is not current:  # The job may have patched it itself.
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        target = _targets[id(owner), name] = _Target(owner, name, current, is_static)
    target.aliases += [module for module in aliases if vars(module).get(name) is current]
    target.patches.append((layer, make))
    target.install()


def replace(owner: Any, name: str, value: Any, layer: Layer, aliases: Iterable[Any] = ()) -> None:
    wrap(owner, name, lambda original: value, layer, aliases)


def around(
    owner: Any, name: str, layer: Layer, aliases: Iterable[Any] = ()
) -> Callable[[Callable[..., Any]], None]:
    """A decorator. Each call of `owner.name` goes to `function(original, *args, **kwargs)`."""

    def register(function: Callable[..., Any]) -> None:
        wrap(owner, name, functools.partial(_patched_with, function), layer, aliases)

    return register


def _patched_with(function: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    return patched


_PATCHED = _patched_with(print, print).__code__


def caller() -> FrameType:
    """Return the frame that called the patched function, skipping any other patches.

    Call this only from inside a function that was registered with `around`.
    """
    frame: Any = sys._getframe()
    while frame.f_code is not _PATCHED:
        frame = frame.f_back
    # Each further patch of that function adds two frames: its own function, and `patched`.
    while (outer := frame.f_back.f_back) and outer.f_code is _PATCHED:
        if (
            getattr(outer.f_locals["original"], "__wrapped__", None)
            is not frame.f_locals["original"]
        ):
            break
        frame = outer
    return frame.f_back


def undo(owner: Any, name: str) -> None:
    """Remove every patch of `owner.name`, unless the job has patched it since."""
    target = _targets.pop((id(owner), name), None)
    if target and getattr(owner, name) is target.installed:
        target.patches.clear()
        target.install()


def installed() -> list[tuple[Any, str]]:
    """Return the owner and the name of everything that is patched in this process."""
    return [(holder, t.name) for t in _targets.values() for holder in (t.owner, *t.aliases)]
