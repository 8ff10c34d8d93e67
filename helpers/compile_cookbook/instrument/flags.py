"""This module reads and sets the flags that let float32 operations round to TF32 or bf16."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn


def _switches() -> dict[str, Any]:
    backends: Any = torch.backends
    return {
        "cuda.matmul": backends.cuda.matmul,
        "cudnn.conv": backends.cudnn.conv,
        "cudnn.rnn": backends.cudnn.rnn,
        "mkldnn.matmul": backends.mkldnn.matmul,
        "mkldnn.conv": backends.mkldnn.conv,
    }


def read_flags(device: str) -> dict[str, str]:
    """Return `ieee`, `tf32` or `bf16` for each kind of operation on `device`."""
    return {
        name: "ieee" if switch.fp32_precision == "none" else switch.fp32_precision
        for name, switch in _switches().items()
        if name.startswith("cu") == (device == "cuda")
    }


def reduce_precision(flags: Mapping[str, str], modules: Iterable[nn.Module]) -> bool:
    """Return whether `flags` lower the precision of a kind of layer that is in `modules`."""
    kinds = {"matmul"}
    for module in modules:
        if "Conv" in type(module).__name__:
            kinds.add("conv")
        if isinstance(module, nn.RNNBase):
            kinds.add("rnn")
    return any(v != "ieee" and name.partition(".")[2] in kinds for name, v in flags.items())


def apply_flags(flags: Mapping[str, str], device: str) -> None:
    current = read_flags(device)
    for name, value in flags.items():
        if current[name] != value:
            _switches()[name].fp32_precision = value
