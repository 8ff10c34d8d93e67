"""Noticing that an optimizer computes in 16 bits, as Muon does, and making it use float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _is_16_bit(value: object) -> bool:
    return value is torch.bfloat16 or value is torch.float16


class Notice16Bits(TorchFunctionMode):
    """Sets `seen` when an operation returns a 16-bit tensor, and changes nothing."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= isinstance(result, Tensor) and _is_16_bit(result.dtype)
        return result


class Widen16Bits(TorchFunctionMode):
    """Gives float64 to code that asks for a 16-bit type."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.bfloat16 or func is Tensor.half:
            func = Tensor.double
        elif func is Tensor.view or not any(map(_is_16_bit, [*args, *kwargs.values()])):
            return func(*args, **kwargs)

        def widen(value: Any) -> Any:
            return torch.float64 if _is_16_bit(value) else value

        result = func(*map(widen, args), **{key: widen(one) for key, one in kwargs.items()})
        # The real cast makes a copy, which the optimizer may go on to change in place.
        return result.clone() if args and result is args[0] else result
