"""This module gives process groups, wrappers and mixed precision the arguments of a CPU run."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...core import patches, torch_private
from .tensors import is_gpu, on_cpu

Arguments = dict[str, Any]
_LAYER = patches.Layer.ENVIRONMENT


def _edit(owner: Any, name: str, change: Callable[[Arguments], object]) -> None:
    """Patch `owner.name` so that `change` can edit each call's arguments, in a dict by name."""

    def editing(original: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def edited(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            change(given.arguments)
            return original(*given.args, **given.kwargs)

        return edited

    modules = [m for n, m in list(sys.modules.items()) if n.startswith(("torch.dist", "torch.amp"))]
    patches.wrap(owner, name, editing, _LAYER, [] if isinstance(owner, type) else modules)


def _device(name: str) -> Callable[[Arguments], None]:
    return lambda arguments: arguments.update({name: on_cpu(arguments[name])})


def _without(*names: str) -> Callable[[Arguments], None]:
    """Return an edit that sets these arguments to None."""
    return lambda arguments: arguments.update(dict.fromkeys(arguments.keys() & set(names)))


def _gloo(arguments: Arguments) -> None:
    _without("device_id", "pg_options")(arguments)
    if "nccl" in str(arguments["backend"]).lower() or not dist.is_initialized():
        arguments["backend"] = "gloo"


def _autocast(arguments: Arguments) -> None:
    if is_gpu(arguments["device_type"]):
        arguments.update(device_type="cpu", dtype=arguments["dtype"] or torch.float16)
        arguments["enabled"] = arguments["enabled"] and arguments["dtype"] != torch.float32


def _fsdp1(arguments: Arguments) -> None:
    arguments["device_id"] = torch.device("cpu")


def _mirror_autocast() -> None:
    """Copy the CPU's autocast state to CUDA, which `torch.is_autocast_enabled()` reports on."""

    def mirrored(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any) -> Any:
            found = method(*args)
            torch.set_autocast_enabled("cuda", torch.is_autocast_enabled("cpu"))
            torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
            return found

        return torch_private.untraced(call)

    torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
    for name in ("__enter__", "__exit__"):
        patches.wrap(torch.autocast, name, mirrored, _LAYER)


def _sum_then_divide(arguments: Arguments) -> None:
    """Make FSDP2 reduce with a plain sum when the script sets its own gradient divide factor.

    FSDP2 would otherwise use a reduction that gloo lacks. This can go once gloo supports it.
    """
    arguments["force_sum_reduction_for_comms"] |= arguments["factor"] is not None


def _not_capturable(arguments: Arguments) -> None:
    if arguments["defaults"].get("capturable"):
        arguments["defaults"]["capturable"] = False


def _with_math(arguments: Arguments) -> None:
    """Add the math backend to those that attention may use, because it runs on the CPU."""
    arguments["backends"] = [*arguments["backends"], torch.nn.attention.SDPBackend.MATH]


def install(gpus: int) -> None:
    module = importlib.import_module
    for name in ("init_process_group", "new_group"):
        _edit(dist, name, _gloo)
    _edit(dist, "barrier", _without("device_ids"))
    for name in ("broadcast_object_list", "send_object_list", "recv_object_list"):
        _edit(dist, name, _without("device"))
    _edit(dist.device_mesh, "init_device_mesh", _device("device_type"))
    for name in ("__init__", "from_group"):
        _edit(dist.DeviceMesh, name, _device("device_type"))
    _edit(nn.parallel.DistributedDataParallel, "__init__", _without("device_ids", "output_device"))
    _edit(module("torch.distributed.fsdp").FullyShardedDataParallel, "__init__", _fsdp1)
    # HYBRID_SHARD would otherwise take each rank for a node, and then reduce no gradient at all.
    _edit(
        module("torch.distributed.fsdp._init_utils"),
        "_init_intra_and_inter_node_groups",
        lambda arguments: arguments.update(num_devices_per_node=min(gpus, dist.get_world_size())),
    )
    collectives = module("torch.distributed.fsdp._fully_shard._fsdp_collectives")
    _edit(collectives, "_get_gradient_divide_factors", _sum_then_divide)
    _edit(torch.autocast, "__init__", _autocast)
    _mirror_autocast()
    _edit(torch.random, "fork_rng", lambda arguments: arguments.update(devices=[]))
    _edit(torch.amp.GradScaler, "__init__", _device("device"))
    for name in ("custom_fwd", "custom_bwd"):
        _edit(torch.amp, name, _device("device_type"))
    _edit(module("torch.utils._device").DeviceContext, "__init__", _device("device"))
    _edit(torch.optim.Optimizer, "__init__", _not_capturable)
    _edit(module("torch.nn.attention"), "_sdpa_kernel", _with_math)
    # SyncBatchNorm has only CUDA kernels, so each rank normalises its own batch.
    patches.replace(nn.SyncBatchNorm, "forward", nn.modules.batchnorm._BatchNorm.forward, _LAYER)
    ddp = nn.parallel.DistributedDataParallel
    patches.replace(ddp, "_passing_sync_batchnorm_handle", lambda self, model: None, _LAYER)
