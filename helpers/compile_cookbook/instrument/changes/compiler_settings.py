"""On a rank: what is changed from outside in how a script is compiled."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch

from ...core import torch_private
from ...core.recording import Event
from ..compiler import dynamo
from ..compiler.fx_graph import CompiledGraph
from ..model import structure
from ..model.models import outermost_modules
from ..recorder import Recorder

if TYPE_CHECKING:
    from . import CompilerChange

_SAME_NUMBERS = ("eager", "aot_eager")  # These backends draw as eager does.


def _configure(change: CompilerChange) -> None:
    for setting in change.settings:
        torch_private.configure(setting.module, setting.name, setting.value)


def _leave_eager(name: str) -> None:
    name = name.partition(" in model ")[0]
    for root in outermost_modules():
        for prefix, module in structure.plain_modules(root):
            if f".{prefix}".endswith(f".{name}.") and not hasattr(module.forward, "_left_eager"):
                module.forward = torch.compiler.disable(module.forward)
                vars(module.forward)["_left_eager"] = True


def enforce(change: CompilerChange, recorder: Recorder) -> None:
    """Again before each compiled call, since the script may have its own value for a setting."""

    def apply_again() -> None:
        _configure(change)
        if change.eager_module and not recorder.losses:
            _leave_eager(change.eager_module)

    if change.backend:
        os.environ["TORCH_BISECT_BACKEND"] = change.backend
    if change.settings or change.eager_module:
        _configure(change)
        dynamo.before_compiled_call(apply_again)


def draw_like_eager(recorder: Recorder, no_cache: CompilerChange, *, from_the_start: bool) -> None:
    """Turn Inductor's `fallback_random` on from the first graph that draws random numbers.

    It is part of the cache's key, so any earlier graph finds what a plain launch would find.
    """
    store, is_on = recorder.store, from_the_start

    def before_compile(graph: CompiledGraph) -> None:
        nonlocal is_on
        if graph.backend in _SAME_NUMBERS:
            return
        if is_on := is_on or graph.draws_random:
            torch_private.configure_compiler(optimize_ddp=None, fallback_random=True)
            store.note(Event.FALLBACK_RANDOM)
        if is_on and graph.has_custom_op:  # Or an earlier check's entry could be the stale one.
            _configure(no_cache)
            store.note(Event.CACHE_PASSED_OVER)

    recorder.on_compile.append(before_compile)
