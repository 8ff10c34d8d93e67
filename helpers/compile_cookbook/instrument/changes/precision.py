"""This module runs in float32 the code that would be compiled, as a referee for 16-bit results.

Weights and optimizer states keep their dtypes, so the run starts each step from the same values.
"""

import re
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core import patches, torch_private
from ..compiler.entry import is_in_compiled_call
from ..recorder import Recorder

_NARROW = (torch.bfloat16, torch.float16)
# These do no arithmetic. A view must stay a view of its base, or a write to it would be lost.
_LEFT_ALONE = re.compile(
    r"__(get|set|len|format|repr|hash)|is_|new_|.*_like$|view|reshape|(un)?squeeze|(un)?flatten"
    r"|transpose|t$|permute|expand|narrow|select|detach|chunk|split|unbind|contiguous|size|dim$"
    r"|numel|stride|element_size|data_ptr|untyped_storage|register_|requires_grad|backward|grad$"
)
_IN_PLACE = re.compile(r".*[^_]_$|__i(add|sub|mul|truediv|div|pow)__|__setitem__")
_DISPATCHERS = ("/torch/overrides.py", "/torch/_tensor.py", "/functional.py", "/precision.py")


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _called_by_the_model() -> bool:
    """Return False for the calls of FSDP and of the recorder, which depend on the real dtypes."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(file for file in files if not file.endswith(_DISPATCHERS))
    return "/torch/distributed/" not in caller and "/compile_cookbook/" not in caller


class _InFloat32(TorchFunctionMode):
    def __init__(self, applies: Callable[[], bool]) -> None:
        super().__init__()
        self._applies = applies

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if _LEFT_ALONE.match(name) and name != "__setitem__":
            return func(*args, **kwargs)
        dtypes = [
            t.dtype for t in torch_private.tensors_in((args, kwargs)) if t.is_floating_point()
        ]
        # Other code is affected only where a float32 result meets one of its 16-bit tensors.
        is_mixed = torch.float32 in dtypes and any(dtype in _NARROW for dtype in dtypes)
        if is_mixed and str(getattr(func, "__module__", "")).startswith("torch.distributed"):
            first, *others = args  # A collective's first argument is its output.
            return func(
                first, *torch_private.map_tensors(lambda t: t.to(dtypes[0]), others), **kwargs
            )
        applies = self._applies()
        if not ((applies or is_mixed) and _called_by_the_model()):
            return func(*args, **kwargs)
        if func in (Tensor.bfloat16, Tensor.half):
            func = Tensor.float
        wide = {key: _widen(value) for key, value in kwargs.items()}
        with torch._C._DisableAutocast():
            result = func(*(widened := _widen(tuple(args))), **wide)
        if name in ("batch_norm", "instance_norm"):  # These update their running statistics.
            with torch.no_grad():
                buffers = [[args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]]
                copies = [[widened[1:3], wide.get("running_mean"), wide.get("running_var")]]
                _write_back(buffers, copies, None)
        if "out" in kwargs:
            return _write_back(kwargs["out"], wide["out"], result)
        in_place = _IN_PLACE.fullmatch(name) or kwargs.get("inplace")
        return _write_back(args[0], widened[0], result) if in_place and args else result


def _write_back(narrow: Any, wide: Any, result: Any) -> Any:
    """Copy what an in-place operation did to float32 copies into the real tensors."""
    for real, copy in zip(*map(torch_private.tensors_in, (narrow, wide)), strict=True):
        if real is not copy:
            real.copy_(copy)
    return narrow if result is wide else result


def raise_precision(recorder: Recorder, *, only_in_optimizer: bool) -> None:
    def applies() -> bool:
        return is_in_compiled_call() and (recorder.graphs.updating or not only_in_optimizer)

    torch_private.enter_everywhere(partial(_InFloat32, applies), patches.Layer.CHANGE)
