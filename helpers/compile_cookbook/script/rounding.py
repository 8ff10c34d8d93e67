"""Making an uncompiled run round differently, to see what rounding alone does to its gradients."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook


def jostle(sign: int) -> None:
    """Move what each layer with weights returns: by one rounding in bf16, and a few in float32."""

    def hook(module: nn.Module, inputs: object, output: object) -> Any:
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.requires_grad):
            return None
        if output.is_sparse or next(module.parameters(recurse=False), None) is None:
            return None
        size = torch.finfo(output.dtype).eps * (0.5 if output.element_size() < 4 else 8)
        # The noise is a function of the value, so that it uses no generator, and so that replicas
        # and a checkpoint's second pass get the same.
        value = output.detach().float()
        noise = (sign * size * value * torch.sin(1e6 * value)).nan_to_num(0.0, 0.0, 0.0)
        return output + noise.to(output.dtype)

    register_module_forward_hook(hook)
