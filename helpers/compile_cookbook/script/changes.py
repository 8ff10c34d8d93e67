"""On a rank: what is changed from outside in how a script is compiled."""

import os

import torch

from ..core import torch_private
from ..core.recording import NO_CACHE, Change, Event
from ..observe import dynamo, structure
from ..observe.fx_graph import CompiledGraph
from ..observe.models import outermost_modules
from ..observe.recorder import Recorder

_SAME_NUMBERS = ("eager", "aot_eager")  # These backends draw as eager does.


def _configure(change: Change) -> None:
    for setting in change.settings:
        torch_private.configure(setting.module, setting.name, setting.value)


def _leave_eager(name: str) -> None:
    name = name.partition(" in model ")[0]
    for root in outermost_modules():
        for prefix, module in structure.plain_modules(root):
            if f".{prefix}".endswith(f".{name}.") and not hasattr(module.forward, "_left_eager"):
                module.forward = torch.compiler.disable(module.forward)
                vars(module.forward)["_left_eager"] = True


def apply_change(recorder: Recorder) -> None:
    """Again before each compiled call, since the script may have its own value for a setting."""
    change = recorder.spec.change

    def enforce() -> None:
        _configure(change)
        if change.eager_module and not recorder.losses:
            _leave_eager(change.eager_module)

    if change.backend:
        os.environ["TORCH_BISECT_BACKEND"] = change.backend
    if change.settings or change.eager_module:
        _configure(change)
        dynamo.before_compiled_call(enforce)


def draw_as_eager(recorder: Recorder) -> None:
    """Turn Inductor's `fallback_random` on from the first graph that draws random numbers.

    It is part of the cache's key, so any earlier graph finds what a plain launch would find.
    """
    mode, store, is_on = recorder.spec.fallback_random, recorder.store, False

    def before_compile(graph: CompiledGraph) -> None:
        nonlocal is_on
        if graph.backend in _SAME_NUMBERS or mode == "never":
            return
        if is_on := is_on or graph.draws_random or mode == "always":
            torch_private.configure_compiler(optimize_ddp=None, fallback_random=True)
            store.note(Event.FALLBACK_RANDOM)
        if is_on and graph.has_custom_op:  # Or an earlier check's entry could be the stale one.
            _configure(NO_CACHE)
            store.note(Event.CACHE_PASSED_OVER)

    recorder.on_compile.append(before_compile)
