"""Whole tensors from a DeepSpeed engine, whose optimizer owns them. These are collectives."""

from torch import Tensor, nn


def manages(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def weight(parameter: Tensor) -> Tensor:
    """Under ZeRO 3 the optimizer's copy. Otherwise the one that the next forward pass reads."""
    from deepspeed.utils import safe_get_full_fp32_param

    return safe_get_full_fp32_param(parameter) if hasattr(parameter, "ds_id") else parameter


def gradient(parameter: Tensor) -> Tensor | None:
    from deepspeed.utils import safe_get_full_grad

    return safe_get_full_grad(parameter)


def load(parameter: Tensor, whole: Tensor) -> None:
    from deepspeed import zero
    from deepspeed.utils import safe_set_full_fp32_param

    whole = whole.to(parameter.device)
    safe_set_full_fp32_param(parameter, whole)
    with zero.GatheredParameters([parameter], modifier_rank=0):
        parameter.data.copy_(whole)


def held_elements(parameter: nn.Parameter) -> int:
    return getattr(parameter, "ds_tensor", parameter).numel()
