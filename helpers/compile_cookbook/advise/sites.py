"""This module hooks the moments on a rank when a script has built its model but not yet run it."""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

from ..core import patches
from ..core.placements import Site
from ..core.system.paths import is_library, portable
from ..instrument.model.models import live_modules
from ..instrument.model.stack import class_names


def users_frames() -> list[FrameType]:
    """Return the stack frames of the user's code, innermost first.

    Lambdas and comprehensions are left out, because no line can be added to them.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (frame for frame in frames if not is_library(frame.f_code.co_filename))
    return [f for f in own if f.f_code.co_name == "<module>" or f.f_code.co_name.isidentifier()]


def site_of(frame: FrameType) -> Site:
    """Return the file and the position of the call that `frame` is executing."""
    at: Any = inspect.getframeinfo(frame, 0).positions
    span = at.lineno, at.col_offset or 0, at.end_lineno, at.end_col_offset or 0
    file = os.path.abspath(frame.f_globals.get("__file__") or frame.f_code.co_filename)
    return Site(file, span, frame.f_globals.get("torch") is torch)


def lightning_modules() -> list[nn.Module]:
    """Return the LightningModules that a Trainer is fitting, except during `configure_model`."""
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())}
    if "_fit_impl" not in callers or "configure_model" in callers:
        return []
    found = (module for module in live_modules() if "LightningModule" in class_names(module))
    return [module for module in found if vars(module).get("_trainer")]


def before_wrapper_or_optimizer(action: Callable[[DDP | None], None]) -> None:
    """Call `action` just before each DDP wrapper or optimizer is initialised.

    Its argument is the DDP wrapper, or None for an optimizer.
    """

    def watch(kind: Any) -> None:
        @patches.around(kind, "__init__", patches.Layer.OBSERVER)
        def watched(construct: Any, /, *args: Any, **kwargs: Any) -> None:
            action(args[0] if kind is DDP else None)
            construct(*args, **kwargs)

    watch(DDP)
    watch(Optimizer)


def on_own_compile(action: Callable[[Any, str, Callable[[], Any]], Any]) -> None:
    """Let `action` decide what the script's own calls to torch.compile return.

    This covers every module that is compiled, and the functions that the user's code compiles.
    `action` receives the object to compile, the user's file and line, and a function that really
    compiles the object.
    """

    @patches.around(torch, "compile", patches.Layer.CHANGE)
    def watched(compile: Any, model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(torch.compile, **options)
        caller, frames = patches.caller().f_code.co_filename, users_frames()
        is_module = isinstance(getattr(model, "__self__", model), nn.Module)
        # A library may compile a function for itself, as flex_attention does.
        if not frames or (is_library(caller) and not is_module):
            return compile(model, **options)
        where = portable(f"{site_of(frames[0]).file}:{frames[0].f_lineno}")
        return action(model, where, lambda: compile(model, **options))
