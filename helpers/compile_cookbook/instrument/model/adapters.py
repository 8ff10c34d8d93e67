"""Where each framework keeps a parameter on this rank, and which part of the whole that is.

Nothing is gathered. The judge puts the shards together.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from ...core.topology import Layout, Wrapper
from . import structure


@dataclass(frozen=True)
class LocalParameter:
    """`weight` and `gradient()` share memory with the model, so writing to them changes it."""

    parameter: Tensor  # What an optimizer is given.
    weight: Tensor
    layout: Layout
    gradient: Callable[[], Tensor | None]
    gradient_layout: Layout | None = None  # If it differs from the weight's.
    after_write: Callable[[], object] = lambda: None  # Updates the framework's other copies.
    mesh: tuple[str, ...] = ()  # Such as ("dp 2", "tp 2").


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def has_values(parameter: Tensor) -> bool:
    """Not on the meta device, and not a gathered copy whose memory FSDP has freed."""
    values = local(parameter)
    return not values.is_meta and (not values.numel() or values.untyped_storage().size() > 0)


def _ranks(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def _flat(shape: Any, start: int | None, numel: int | None, wrapper: Wrapper, group: Any) -> Layout:
    indices = range(start, start + numel) if numel and start is not None else range(0)
    return Layout(tuple(shape), ((indices,),), True, wrapper, _ranks(group))


def _gradient(parameter: Tensor) -> Tensor | None:
    gradient, placements = parameter.grad, getattr(parameter, "placements", None)
    if isinstance(gradient, DTensor) and placements not in (None, gradient.placements):
        # A partial sum means nothing by itself. The optimizer would make the same reduction.
        gradient = parameter.grad = gradient.redistribute(placements=placements)
    return None if gradient is None else local(gradient)


def plain(parameter: Tensor) -> LocalParameter:
    weight = local(parameter)
    return LocalParameter(
        parameter, weight, Layout(tuple(weight.shape)), lambda: _gradient(parameter)
    )


@cache
def _indices(size: int, dimension: int, mesh: Any, placements: Any) -> tuple[range, ...]:
    """Which indices of one dimension this rank holds, found by sharding the indices themselves."""
    own = [p if getattr(p, "dim", None) == dimension else Replicate() for p in placements]
    every = torch.arange(size).view(*[1] * dimension, size)
    runs: list[range] = []
    for index in (
        distribute_tensor(every, mesh, own, src_data_rank=None).to_local().flatten().tolist()
    ):
        start = runs.pop().start if runs and runs[-1].stop == index else index
        runs.append(range(start, index + 1))
    return tuple(runs)


def _dtensor(parameter: Tensor, spec: Any) -> LocalParameter:
    mesh, shape = spec.mesh, tuple(spec.shape)
    shard = tuple(_indices(size, d, mesh, spec.placements) for d, size in enumerate(shape))
    layout = Layout(shape, shard, False, "DTensor", tuple(mesh.mesh.flatten().tolist()))
    sizes = zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, strict=True)
    return replace(
        plain(parameter), layout=layout, mesh=tuple(f"{n} {s}".strip() for n, s in sizes)
    )


def _megatron(parameter: Any) -> LocalParameter:
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    group, cut = get_tensor_model_parallel_group(), parameter.partition_dim
    shape, shard = list(parameter.shape), [(range(size),) for size in parameter.shape]
    stride = getattr(parameter, "partition_stride", 1)  # As for a fused gate and up projection.
    size = shape[cut] // stride
    starts = ((piece * group.size() + group.rank()) * size for piece in range(stride))
    shard[cut] = tuple(range(start, start + size) for start in starts)  # type: ignore[assignment]
    shape[cut] *= group.size()
    layout = Layout(tuple(shape), tuple(shard), False, "Megatron", _ranks(group))
    return replace(plain(parameter), layout=layout, mesh=(f"tp {group.size()}",))


def _zero3(parameter: Any) -> LocalParameter:
    """The weight is the optimizer's float32 copy. The last rank's shard is padded."""
    from deepspeed.utils import safe_get_local_grad

    group, shard, optimizer = (
        parameter.ds_process_group,
        parameter.ds_tensor,
        parameter._z3_optimizer,
    )
    start = dist.get_rank(group) * shard.numel()
    numel = max(0, min(shard.numel(), parameter.ds_numel - start))
    layout = _flat(parameter.ds_shape, start, numel, "DeepSpeed", group)
    if not parameter.requires_grad:
        return LocalParameter(parameter, shard[:numel], layout, lambda: None)
    weight = optimizer._get_fp32_opt_state_partition(parameter, True)[0].detach()

    def after_write() -> None:
        shard.copy_(weight)
        parameter.partition()  # Drops a gathered copy, which small parameters keep.

    def gradient() -> Tensor:
        return safe_get_local_grad(parameter)[:numel]

    return LocalParameter(parameter, weight[:numel], layout, gradient, after_write=after_write)


def _zero1_or_2(parameter: Any) -> LocalParameter:
    """Every rank has the whole weight, and the gradient of the fragment that it updates."""
    mapping, group = parameter._hp_mapping, parameter._dp_group
    layout = Layout(tuple(parameter.shape), wrapper="DeepSpeed", group=_ranks(group))
    found = replace(plain(parameter), layout=layout)
    found = replace(found, after_write=lambda: parameter.set_full_hp_param(parameter.data))
    if parameter.grad is not None and getattr(parameter, "_hp_grad", None) is None:
        return found
    address = mapping and mapping.lp_fragment_address
    start, numel = (address.start, address.numel) if address else (0, 0)

    def gradient() -> Tensor:
        if not mapping:
            return parameter.new_empty(0)
        values = mapping.get_lp_grad_fragment(parameter._index_in_param_group).flatten()
        return values[start : start + numel] if values.numel() > numel else values

    fragment = _flat(parameter.shape, start, numel, "DeepSpeed", group)
    return replace(found, gradient=gradient, gradient_layout=fragment)


def _fsdp1(fsdp: Any) -> Iterator[tuple[Any, LocalParameter]]:
    """Each original parameter of one wrapper, with where it was: its module and attribute."""
    if (flat := fsdp._flat_param) is None:
        return
    for index, (origin, shard) in enumerate(
        zip(flat._param_infos, flat._shard_param_infos, strict=True)
    ):
        numel, offset = shard.numel_in_shard or 0, shard.offset_in_shard or 0
        start, group = shard.intra_param_start_idx, fsdp.process_group
        layout, part = (
            _flat(flat._shapes[index], start, numel, "FSDP", group),
            slice(offset, offset + numel),
        )
        if flat._params:  # use_orig_params
            yield origin, replace(plain(flat._params[index]), layout=layout)
            continue

        def gradient(part: slice = part) -> Tensor | None:
            return None if flat.grad is None else flat.grad[part]

        yield origin, LocalParameter(flat, flat._local_shard[part], layout, gradient)


def by_kind(parameter: Tensor) -> LocalParameter:
    if hasattr(parameter, "ds_id"):
        return _zero3(parameter)
    if hasattr(parameter, "_hp_mapping"):
        return _zero1_or_2(parameter)
    if getattr(parameter, "tensor_model_parallel", False):
        return _megatron(parameter)
    # Around tensor parallelism, DDP keeps the local shard as the parameter, and its spec beside it.
    spec = getattr(parameter, "_spec", None) or getattr(parameter, "_st_info", None)
    return _dtensor(parameter, spec) if spec else plain(parameter)


def _normalized(found: LocalParameter) -> LocalParameter:
    """A shard that is everything is no shard, and neither is one that its layout does not fit."""
    layout, numel = found.layout, found.weight.numel()
    if numel == math.prod(layout.shape):
        return replace(found, layout=replace(layout, shard=(), flat=False))
    return found if numel == layout.local_numel else plain(found.parameter)


def local_parameters(model: nn.Module) -> dict[str, LocalParameter]:
    """By name in the plain model."""
    prefixes = {id(module): prefix for prefix, module in structure.plain_modules(model)}
    in_fsdp1 = {
        prefixes[id(origin.module)] + origin.param_name: found
        for module in model.modules()
        if isinstance(module, FSDP)
        for origin, found in _fsdp1(module)
    }
    taken = {id(found.parameter): name for name, found in in_fsdp1.items()}
    found = {
        taken.get(id(parameter), name): by_kind(parameter)
        for name, parameter in structure.parameters(model).items()
    }
    return {name: _normalized(one) for name, one in (found | in_fsdp1).items()}


def data_parallel_ranks(model: nn.Module) -> set[int]:
    """The ranks over which a wrapper in `model` averages this rank's gradients."""
    found: set[int] = set()
    module: Any
    for module in model.modules():
        if isinstance(module, DDP | FSDP):
            found |= set(_ranks(module.process_group))
        elif isinstance(module, FSDPModule):
            state = vars(module._get_fsdp_state())
            for group in state.get("_fsdp_param_groups", [state.get("_fsdp_param_group")]):
                found |= set(group.mesh_info.mesh.mesh.flatten().tolist() if group else ())
        elif group := vars(module).get("data_parallel_group"):  # DeepSpeed's engine.
            found |= set(_ranks(group) if isinstance(group, dist.ProcessGroup) else ())
    return found


def wrapper_layouts(model: nn.Module) -> dict[int, dict[str, Any]]:
    """What the wrappers in `model` add to the layout of each whole parameter, by its id."""
    found: dict[int, dict[str, Any]] = {}
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        found = {id(parameter): {"wrapper": "DTensor"} for parameter in model.parameters()}
    for module in model.modules():  # Outer wrappers come first, and inner ones overrule them.
        if isinstance(module, DDP):
            ddp = {"wrapper": "DDP", "group": _ranks(module.process_group)}
            named, ignored = module.module.named_parameters(), module.parameters_to_ignore
            found |= {id(parameter): ddp for name, parameter in named if name not in ignored}
    return found
