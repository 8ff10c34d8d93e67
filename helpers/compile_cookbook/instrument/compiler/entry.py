"""This module intercepts the calls of whatever `torch.compile` returned, in any stance.

Graphs exist only in the compiled run, but these calls exist in the eager run too. They are
therefore the places at which the two runs can be compared.
"""

import functools
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from ...core import patches, torch_private

# A hook is given the function to call, what was passed to torch.compile, and the call's arguments.
Hook = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]

_hooks: list[Hook] = []
_this_thread = threading.local()


def is_in_compiled_call() -> bool:
    return getattr(_this_thread, "is_inside", False)


def around_compiled_calls(hook: Hook) -> None:
    """Pass each call through `hook`, except for a call from inside another compiled function."""
    from torch._dynamo.eval_frame import _TorchDynamoContext

    _hooks.append(hook)
    if len(_hooks) > 1:
        return

    @patches.around(_TorchDynamoContext, "__call__", patches.Layer.OBSERVER)
    def decorate(original: Any, context: Any, target: Any) -> Any:
        compiled = original(context, target)
        is_function = isinstance(compiled, FunctionType) and context.callback
        return _with_hooks(compiled, target) if is_function else compiled


def _with_hooks(compiled: Any, target: Any) -> Callable[..., Any]:
    def through(index: int, /, *args: Any, **kwargs: Any) -> Any:
        if index == len(_hooks):
            return compiled(*args, **kwargs)
        return _hooks[index](functools.partial(through, index + 1), target, args, kwargs)

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or getattr(_this_thread, "is_inside", False):
            return compiled(*args, **kwargs)
        _this_thread.is_inside = True
        try:
            return through(0, *args, **kwargs)
        finally:
            _this_thread.is_inside = False

    # With these two attributes, torch and the frameworks unwrap this as they would `compiled`.
    vars(call).update(__wrapped__=compiled.__wrapped__, _torchdynamo_wrapper_id=id(call))
    return torch_private.untraced(call)
