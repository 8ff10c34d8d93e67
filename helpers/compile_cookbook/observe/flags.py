"""The switches that let float32 operations round to TF32 or bf16."""

from typing import Any

import torch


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
    """`ieee`, `tf32` or `bf16` for each kind of operation on `device`."""
    return {
        name: "ieee" if switch.fp32_precision == "none" else switch.fp32_precision
        for name, switch in _switches().items()
        if name.startswith("cu") == (device == "cuda")
    }


def apply_flags(flags: dict[str, str], device: str) -> None:
    current = read_flags(device)
    for name, value in flags.items():
        if current[name] != value:
            _switches()[name].fp32_precision = value
