"""The notebook parameters: their defaults, and how text from a command line becomes a value."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from .errors import UsageError, unknown
from .topology import Topology

SWITCH = {
    **dict.fromkeys(("true", "1", "on", "yes"), True),
    **dict.fromkeys(("false", "0", "off", "no"), False),
}


@dataclass(frozen=True)
class Settings:
    world_size: int = 2
    tp_size: int = 1  # Consecutive ranks that share a batch and split the layers.
    backend: str = "inductor"
    variant_backend: str = "aot_eager"
    optimize_ddp: bool | str = True
    device: str = "auto"
    dist_backend: str = "auto"
    mode: str = "default"
    model: Any = "small"  # A built-in name, "module:function", or a Workload.
    precision: str = "fp32"
    steps: int = 5
    batch_size: int | None = None
    seed: int = 0
    timeout: float = 900.0
    results_dir: Path | None = None
    only: str | None = None  # The name of the one check that a notebook is to run.
    ray_address: str | None = None
    link_mbit: int = 1000  # The link speed for a timing on CPUs. 0 means no limit.
    rounds: int = 20  # How many rounds a timing has.
    pp_size: int = 1  # Ranks that share a batch, each with its own stages of the model.
    cp_size: int = 1  # Ranks that share a batch, each with a part of every sequence.
    sequence_length: int | None = None  # If it is None, the workload's own length is used.
    depth: int | None = None  # The number of blocks. If it is None, the workload's own is used.
    experts: int | None = None  # If set, each block's MLP becomes a mixture of this many experts.

    @property
    def topology(self) -> Topology:
        return Topology(self.world_size, self.tp_size, self.pp_size, self.cp_size)

    def updated(self, values: Mapping[str, object]) -> Self:
        """Return a copy with `values` parsed and checked. They may be text, as from papermill."""
        for name in values:
            if name not in _PARSERS:
                raise unknown("parameter", name, NAMES)
        return replace(self, **{name: _PARSERS[name](name, v) for name, v in values.items()})


def _is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none"))


def _whole_number(least: int) -> Callable[[str, object], int]:
    def parse(name: str, value: object) -> int:
        text = str(value).strip().removesuffix(".0")
        if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= least):
            raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        return int(text)

    return parse


def _whole_number_or_none(least: int) -> Callable[[str, object], int | None]:
    return lambda name, value: None if _is_none(value) else _whole_number(least)(name, value)


def _seconds(name: str, value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise UsageError(f"{name} must be seconds, above 0 and at most 1000000, not {value!r}.")
    return seconds


def _choice(*valid: str) -> Callable[[str, object], str]:
    def parse(name: str, value: object) -> str:
        if (text := str(value).strip().lower()) not in valid:
            raise unknown(name, value, valid)
        return text

    return parse


# The common values below are accepted without asking torch, which would mean importing Dynamo.


def _backend(name: str, value: object) -> str:
    text = str(value).strip()
    if text.lower() in ("nccl", "gloo", "mpi"):
        raise UsageError(
            f"{name} is the torch.compile backend (inductor, aot_eager, eager, ...), and {text} is "
            f"a process-group backend. Set dist_backend instead: auto, nccl or gloo."
        )
    if text not in (common := ("inductor", "aot_eager", "eager")):
        import torch

        if text not in torch.compiler.list_backends(exclude_tags=()):
            error = unknown(name, value, dict.fromkeys([*common, *torch.compiler.list_backends()]))
            raise UsageError(f"{error} torch.compiler.list_backends(()) names debugging ones too.")
    return text


def _mode(name: str, value: object) -> str:
    if value is None or value == "default":
        return "default"
    from .torch_private import compile_modes

    return _choice(*compile_modes())(name, value)


def _optimize_ddp(name: str, value: object) -> bool | str:
    if (text := str(value).strip().lower()) in SWITCH:
        return SWITCH[text]
    from .torch_private import optimize_ddp_modes

    return _choice("true", "false", *optimize_ddp_modes())(name, value)


def _ray_address(name: str, value: object) -> str | None:
    if _is_none(value):
        return None
    text = str(value).strip()
    match = re.fullmatch(r"auto|[^\s/]+:(\d{1,5})", text, re.ASCII)
    if not match or int(match[1] or 0) > 65535:
        raise UsageError(f"{name} must be HOST:PORT or auto, not {value!r}.")
    return text


def _directory(name: str, value: object) -> Path | None:
    return None if _is_none(value) else writable_directory(name, str(value))


def writable_directory(name: str, value: str | Path) -> Path:
    """Return `value` as an absolute path. Raise UsageError if files cannot be made there."""
    path = Path(value).expanduser().absolute()
    existing = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if not existing.is_dir():
        raise UsageError(f"{name} must be a directory, but {existing} is a file.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"{name} must be writable, but {existing} is not.")
    return path


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "world_size": _whole_number(1),
    "tp_size": _whole_number(1),
    "backend": _backend,
    "variant_backend": _backend,
    "optimize_ddp": _optimize_ddp,
    "device": _choice("auto", "cuda", "cpu"),
    "dist_backend": _choice("auto", "nccl", "gloo"),
    "mode": _mode,
    "model": lambda name, value: value,  # workloads.resolve checks it, by importing it.
    "precision": _choice("fp32", "bf16"),
    "steps": _whole_number(1),
    "batch_size": _whole_number_or_none(1),
    "seed": _whole_number(0),
    "timeout": _seconds,
    "results_dir": _directory,
    "only": lambda name, value: None if _is_none(value) else str(value).strip(),
    "ray_address": _ray_address,
    "link_mbit": _whole_number(0),
    "rounds": _whole_number(1),
    "pp_size": _whole_number(1),
    "cp_size": _whole_number(1),
    "sequence_length": _whole_number_or_none(1),
    "depth": _whole_number_or_none(1),
    "experts": _whole_number_or_none(2),
}
NAMES = tuple(item.name for item in fields(Settings))
