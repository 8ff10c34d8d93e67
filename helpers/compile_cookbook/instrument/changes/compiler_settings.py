"""This module runs on a rank, and changes how a script is compiled without editing the script."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...core import torch_private
from ...core.observations import OUTSIDE_THE_MODEL
from ...core.recording import Event
from ..compiler import dynamo
from ..compiler.entry import around_compiled_calls
from ..compiler.fx_graph import CompiledGraph
from ..model import structure
from ..model.models import outermost_modules
from ..recorder import Recorder

if TYPE_CHECKING:
    from . import CompilerChange

# These backends already generate the same random numbers as eager mode.
_SAME_NUMBERS = ("eager", "aot_eager")


def _configure(change: CompilerChange) -> None:
    for setting in change.settings:
        torch_private.configure(setting.module, setting.name, setting.value)


def _leave_eager(name: str) -> None:
    """Disable compilation for the `forward` of the module that has this name."""
    name = name.partition(" in model ")[0]
    for root in outermost_modules():
        for prefix, module in structure.plain_modules(root):
            has_name = f".{prefix}".endswith(f".{name}.")
            has_class = name == type(module).__name__ + OUTSIDE_THE_MODEL
            if (has_name or has_class) and not hasattr(module.forward, "_left_eager"):
                module.forward = torch.compiler.disable(module.forward)
                vars(module.forward)["_left_eager"] = True


def _floats_as_tensors(call: Callable[..., Any], target: object, args: Any, kwargs: Any) -> Any:
    def convert(value: object) -> object:
        return torch.tensor(value) if type(value) is float else value

    return call(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})


def _eager_for_input_gradients(
    call: Callable[..., Any], target: object, args: Any, kwargs: Any
) -> Any:
    """Run the call eagerly if it may be differentiated with respect to one of its inputs."""
    inputs = (t for t in torch_private.tensors_in((args, kwargs)) if t.requires_grad)
    if all(isinstance(tensor, nn.Parameter) or not tensor.is_leaf for tensor in inputs):
        return call(*args, **kwargs)
    with torch.compiler.set_stance("force_eager"):
        return call(*args, **kwargs)


def enforce(change: CompilerChange, recorder: Recorder) -> None:
    """Apply `change` now, and again before each compiled call in case the script overrides it."""

    def apply_again() -> None:
        _configure(change)
        if change.eager_module and not recorder.losses:
            _leave_eager(change.eager_module)

    if change.backend:
        os.environ["TORCH_BISECT_BACKEND"] = change.backend
    if change.floats_as_tensors:
        around_compiled_calls(_floats_as_tensors)
    if change.eager_for_input_gradients:
        around_compiled_calls(_eager_for_input_gradients)
    if change.empty_cache:
        # No earlier graph has this tag in its key. The C++ and Triton kernels stay cached.
        tag = f"{recorder.store.scratch.name}-{recorder.store.name}"
        torch_private.configure("torch.compiler.config", "cache_key_tag", tag)
    if change.settings or change.eager_module:
        _configure(change)
        dynamo.before_compiled_call(apply_again)


def draw_like_eager(recorder: Recorder, no_cache: CompilerChange, *, from_the_start: bool) -> None:
    """Turn on Inductor's `fallback_random`, starting at the first graph that uses random numbers.

    The setting is part of the cache key. Leaving it off until then lets earlier graphs use the same
    cache entries as they would in a normal launch of the script.
    """
    store, is_on = recorder.store, from_the_start

    def before_compile(graph: CompiledGraph) -> None:
        nonlocal is_on
        if graph.backend in _SAME_NUMBERS:
            return
        is_on = is_on or graph.draws_random
        if is_on:
            torch_private.configure_compiler(optimize_ddp=None, fallback_random=True)
            store.note(Event.FALLBACK_RANDOM)
        # The cache key leaves out a custom operator's Python code, so an entry from an earlier
        # check could be stale. The cache can stay on here once this is fixed:
        # https://github.com/pytorch/pytorch/issues/144344
        if is_on and graph.has_custom_op:
            _configure(no_cache)
            store.note(Event.CACHE_PASSED_OVER)

    recorder.on_compile.append(before_compile)
