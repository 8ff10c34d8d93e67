"""This module makes gloo accept the calls that a script for NCCL may make."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ...core import patches, torch_private

_LAYER = patches.Layer.ENVIRONMENT
_COPYING = ("gather", "scatter", "alltoall", "all_to_all")


def _detached(collective: Callable[..., Any]) -> Callable[..., Any]:
    """NCCL ignores autograd. gloo copies between tensors, which autograd may refuse or record."""

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = torch_private.map_tensors(torch.Tensor.detach, (args, kwargs))
        return collective(*args, **kwargs)

    return torch_private.untraced(call)


def _with_future(get_future: Callable[..., Any]) -> Callable[..., Any]:
    """Some of gloo's collectives have no future. They are waited for, and get a completed one."""

    def call(work: Any) -> Any:
        try:
            return get_future(work)
        except RuntimeError:
            work.wait()
            future: Any = torch.futures.Future()
            future.set_result([])
            return future

    return torch_private.untraced(call)


def install() -> None:
    for name in [name for name in vars(dist.ProcessGroup) if any(w in name for w in _COPYING)]:
        patches.wrap(dist.ProcessGroup, name, _detached, _LAYER)
    patches.wrap(dist.Work, "get_future", _with_future, _LAYER)
