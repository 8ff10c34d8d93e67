"""This module keeps tensors on the CPU when a script asks for a GPU.

It uses a torch function mode, which Dynamo can trace through.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core import patches, torch_private

_CPU = torch.device("cpu")
_UNCHANGED = (Tensor.cuda, Tensor.pin_memory)
_MOVES = (Tensor.to, torch_private.parse_to)


def is_gpu(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def on_cpu(device: Any) -> Any:
    """Replace a GPU with the CPU. A device that was given as a string stays a string."""
    return ("cpu" if isinstance(device, str) else _CPU) if is_gpu(device) else device


class _OnCPU(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs) if kwargs else {}
        if func in _UNCHANGED:
            return args[0]
        # Moving a tensor from a GPU copies it. FSDP1 relies on that when it gathers an optimizer's
        # state, since it uses one buffer for all of it.
        if func is Tensor.cpu:
            return func(*args, **kwargs).clone()
        if func is Tensor.record_stream:
            return None
        if func is torch.device:  # A framework checks that its device's type is cuda.
            return func(*(["cuda", *args] if args and type(args[0]) is int else args), **kwargs)
        if func in _MOVES:
            args = [on_cpu(value) for value in args]
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


def prepare_dynamo() -> None:
    # Dynamo must not compile the mode by itself, for an operation that a GPU runs eagerly.
    torch_private.untraced(_OnCPU.__torch_function__)
    torch_private.return_floats_past(_OnCPU, patches.Layer.ENVIRONMENT)


def node_on_cpu(kind: str, target: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Rewrite the target and the arguments of a graph node so that it runs on the CPU.

    This is needed because the mode is not active inside a checkpoint that Dynamo traces.
    """
    if kind == "call_method" and target in ("cuda", "pin_memory", "record_stream"):
        return "to", (args[0], "cpu"), {}
    if kind == "call_method" and target == "to":
        args = tuple(map(on_cpu, args))
    return target, args, {k: on_cpu(v) if k == "device" else v for k, v in kwargs.items()}


class _AnyGenerator(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(on_cpu(device))


def install() -> None:
    layer = patches.Layer.ENVIRONMENT
    torch_private.enter_everywhere(_OnCPU, layer)
    for storage in (torch.UntypedStorage, torch.storage.TypedStorage):
        patches.replace(storage, "cuda", lambda self, *_, **__: self, layer)
    patches.replace(torch, "Generator", _Generator, layer)
    torch.serialization.register_package(
        1, lambda storage: None, lambda storage, place: storage if is_gpu(place) else None
    )
