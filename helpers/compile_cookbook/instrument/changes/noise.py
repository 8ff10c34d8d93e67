"""Adding rounding noise to a run, to see what that alone does, or taking dropout's noise away."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode

from ...core import patches, torch_private
from ..flags import read_flags

_MATMUL = re.compile(r"linear|matmul|mm$|einsum|tensordot|attention")
_EPS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def _perturbed(tensor: Tensor, roundings: float) -> Tensor:
    """The noise is a function of the value. So it uses no generator, and replicas and a
    checkpoint's second pass get the same."""
    value = tensor.detach().float()
    noise = roundings * torch.finfo(tensor.dtype).eps * value * torch.sin(1e6 * value)
    return tensor + noise.nan_to_num(0.0, 0.0, 0.0).to(tensor.dtype)


def _is_dense_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.is_sparse


def perturb_layers(sign: int) -> None:
    """Move what each layer with weights returns: by one rounding in bf16, and a few in float32."""

    def hook(module: nn.Module, inputs: object, output: Any) -> Any:
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights and _is_dense_float(output) and output.requires_grad:
            return _perturbed(output, sign * (0.5 if output.element_size() < 4 else 8))
        return None

    torch_private.allow_global_hooks()
    register_module_forward_hook(hook)


def perturb_low_precision() -> None:
    torch_private.enter_everywhere(PerturbLowPrecision, patches.Layer.CHANGE)


def _no_dropout(input: Tensor, *args: object, **kwargs: object) -> Tensor:
    return input


def turn_dropout_off() -> None:
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
        patches.replace(F, name, _no_dropout, patches.Layer.CHANGE)


def _summed_in_float32(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Eager may add up a 16-bit weight's gradient in 16 bits, unlike a compiler."""
    if func not in (F.layer_norm, F.group_norm, F.rms_norm, F.embedding):
        return func(*args, **kwargs)
    floats = [t for t in torch_private.tensors_in((args, kwargs)) if t.is_floating_point()]
    narrow = all(t.element_size() == 2 for t in floats) and not kwargs.get("max_norm")
    if not narrow or torch.is_autocast_enabled(floats[0].device.type):
        return func(*args, **kwargs)
    args, kwargs = torch_private.map_tensors(
        lambda t: t.float() if t.is_floating_point() else t, (args, kwargs)
    )
    return func(*args, **kwargs).to(floats[0].dtype)


class PerturbLowPrecision(TorchFunctionMode):
    """Moves only 16-bit and TF32 results, to show how much each gradient depends on them."""

    def _float32_eps(self, name: str, device: str) -> float:
        """Of the narrower type that a switch lets this float32 operation use, or else 0."""
        kind = "conv" if name.startswith("conv") else "rnn" if name in ("lstm", "gru") else ""
        if not (kind := kind or ("matmul" if _MATMUL.search(name) else "")):
            return 0.0
        flags = read_flags(device)
        return max((_EPS.get(to, 0.0) for flag, to in flags.items() if kind in flag), default=0.0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = _summed_in_float32(func, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if type(result) is tuple and result and re.search("attention|lstm|gru", name):
            return self._moved(func, name, args, result[0]), *result[1:]
        return self._moved(func, name, args, result)

    def _moved(self, func: Callable[..., Any], name: str, args: Any, result: Any) -> Any:
        if _is_dense_float(result) and result.dtype == torch.float32:
            eps = self._float32_eps(name, result.device.type)
            return _perturbed(result, eps / torch.finfo(result.dtype).eps) if eps else result
        if not (_is_dense_float(result) and result.element_size() == 2 and args):
            return result
        if result is args[0] or (torch_private.is_view(result) and func is not F.linear):
            return result
        narrowed = _is_dense_float(args[0]) and args[0].element_size() >= 4
        computed = result.grad_fn is not None or func in (F.linear, F.embedding, F.conv2d)
        return _perturbed(result, 1) if narrowed or computed else result
