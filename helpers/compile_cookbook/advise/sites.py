"""This module runs on a rank, and finds the calls in the user's code that are in progress."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..core import patches, torch_private
from ..core.placements import Site
from ..core.system.paths import is_library


def users_frames() -> list[FrameType]:
    """Return the stack frames of the user's code, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame for frame in frames if not is_library(frame.f_code.co_filename)]


def file_of(frame: FrameType) -> str:
    return os.path.abspath(frame.f_globals.get("__file__") or frame.f_code.co_filename)


def site_of(frame: FrameType) -> Site:
    """Return the file and the position of the call that `frame` is executing."""
    at: Any = inspect.getframeinfo(frame, 0).positions
    span = at.lineno, at.col_offset or 0, at.end_lineno, at.end_col_offset or 0
    return Site(file_of(frame), span)


def users_sites() -> tuple[Site, ...]:
    return tuple(map(site_of, users_frames()))


def around_backward(hook: Callable[[Callable[[], None], Any], None]) -> None:
    """Pass each outermost backward pass through `hook`, with the tensors that it starts from."""
    import torch

    is_inside = False

    def watched(backward: Callable[..., None]) -> Callable[..., None]:
        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal is_inside
            if is_inside:  # A torch function mode or a reentrant checkpoint calls it again.
                return backward(tensors, *args, **kwargs)
            is_inside = True
            try:
                hook(torch_private.untraced(lambda: backward(tensors, *args, **kwargs)), tensors)
            finally:
                is_inside = False

        return torch_private.untraced(watched_backward)

    patches.wrap(torch.autograd, "backward", watched, patches.Layer.OBSERVER)
