"""This module adds rounding noise to a run to measure its effect, and can fix dropout's masks."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode

from ...core import patches, torch_private
from ..flags import read_flags

_MATMUL = re.compile(r"linear|matmul|mm$|einsum|tensordot|attention")
_EPS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
_CHUNK = 2**22
_PRIME = 32749  # Its square fits in the 32-bit integers with which Inductor may index.


def _perturbed(tensor: Tensor, roundings: float) -> Tensor:
    """Return `tensor` with each element moved by up to `roundings` rounding errors.

    The noise is a function of the value and uses no random number generator. Replicas therefore get
    the same noise, and so does the recomputation under activation checkpointing.
    """
    size = roundings * torch.finfo(tensor.dtype).eps

    def noise_for(part: Tensor) -> Tensor:
        value = part.float()
        return (size * value * torch.sin(1e6 * value)).nan_to_num(0.0, 0.0, 0.0).to(part.dtype)

    if type(tensor) is not Tensor or tensor.numel() <= _CHUNK:
        return tensor + noise_for(tensor.detach())
    # A float32 copy of a language model's logits may not fit beside the job, so this makes none.
    result = tensor.clone(memory_format=torch.contiguous_format)
    for part in result.detach().view(-1).split(_CHUNK):
        part += noise_for(part)
    return result


def _is_dense_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.is_sparse


def perturb_layers(sign: int) -> None:
    """Add noise to the output of each layer that has weights.

    The noise is about one rounding error for a 16-bit output, and a few for a float32 output.
    """

    def hook(module: nn.Module, inputs: object, output: Any) -> Any:
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights and _is_dense_float(output):
            return _perturbed(output, sign * (0.5 if output.element_size() < 4 else 8))
        return None

    torch_private.allow_global_hooks()
    register_module_forward_hook(hook)


def perturb_low_precision() -> None:
    torch_private.enter_everywhere(PerturbLowPrecision, patches.Layer.CHANGE)


def _with_fixed_mask(unbatched: int | None) -> Callable[..., Tensor]:
    """Return a dropout function whose mask depends only on the shape and the rate.

    It drops whole channels if `unbatched` is given, which is the number of dimensions of an input
    that has no batch.
    """

    def dropout(
        input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return input
        shape = list(input.shape)
        if unbatched is not None:
            kept = 1 if input.dim() == unbatched else 2
            shape = shape[:kept] + [1] * (len(shape) - kept)
        factor: Any = 1 / (1 - p) if p < 1 else 0.0
        if not isinstance(input, DTensor):  # A DTensor cannot be multiplied by a plain mask.
            index = torch.arange(math.prod(shape), device=input.device).view(shape) % _PRIME
            scrambled = (index * 7919 + 12345) % _PRIME * (index + 101) % _PRIME
            factor = (scrambled >= p * _PRIME).to(input.dtype) * factor
        return input.mul_(factor) if inplace else input * factor

    return dropout


def fix_dropout_masks() -> None:
    for name, unbatched in {
        "dropout": None,
        "dropout1d": 2,
        "dropout2d": 0,
        "dropout3d": 4,
    }.items():
        patches.replace(F, name, _with_fixed_mask(unbatched), patches.Layer.CHANGE)


def _summed_in_float32(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func`, in float32 if it is a normalisation or an embedding with 16-bit inputs.

    Eager mode may accumulate the gradient of such a weight in 16 bits, which compiled code does
    not.
    """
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
    """This mode adds noise to 16-bit and TF32 results, to show its effect on the gradients."""

    def _float32_eps(self, name: str, device: str) -> float:
        """Return the epsilon of the narrower type that this float32 operation may use, or 0."""
        if name.startswith("conv"):
            kind = "conv"
        elif name in ("lstm", "gru"):
            kind = "rnn"
        elif _MATMUL.search(name):
            kind = "matmul"
        else:
            return 0.0
        flags = read_flags(device)
        return max((_EPS.get(to, 0.0) for flag, to in flags.items() if kind in flag), default=0.0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = _summed_in_float32(func, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if type(result) is tuple and result and re.search("attention|lstm|gru", name):
            return self._with_noise(func, name, args, result[0]), *result[1:]
        return self._with_noise(func, name, args, result)

    def _with_noise(self, func: Callable[..., Any], name: str, args: Any, result: Any) -> Any:
        """Return `result`, with noise if the operation rounded it to a low precision."""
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
