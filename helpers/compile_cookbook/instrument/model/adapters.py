"""These adapters find where each framework keeps a parameter on this rank, and which shard it is.

Nothing is gathered here. The judge package puts the shards together.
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

    parameter: Tensor  # This is the tensor that an optimizer is given.
    weight: Tensor
    layout: Layout
    gradient: Callable[[], Tensor | None]
    # This is set only if it differs from the weight's layout.
    gradient_layout: Layout | None = None
    # Call this after writing to `weight`, to update the framework's other copies.
    after_write: Callable[[], object] = lambda: None
    # Call this with the result of `gradient()` after writing to it, since it may be a copy.
    after_gradient_write: Callable[[Tensor], object] = lambda gradient: None
    mesh: tuple[str, ...] = ()  # An example is ("dp 2", "tp 2").


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def has_values(parameter: Tensor) -> bool:
    """Return False for a tensor on the meta device, or a gathered copy that FSDP has freed."""
    values = local(parameter)
    return not values.is_meta and (not values.numel() or values.untyped_storage().size() > 0)


def _ranks(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def _flat(shape: Any, start: int | None, numel: int | None, wrapper: Wrapper, group: Any) -> Layout:
    """Return the layout of a shard that is one range of the flattened parameter."""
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
    """Return the indices that this rank holds in one dimension, by sharding the indices."""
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

    group, split_dim = get_tensor_model_parallel_group(), parameter.partition_dim
    shape, shard = list(parameter.shape), [(range(size),) for size in parameter.shape]
    # The stride is above 1 for fused layers, such as a gate and an up projection.
    stride = getattr(parameter, "partition_stride", 1)
    size = shape[split_dim] // stride
    starts = ((piece * group.size() + group.rank()) * size for piece in range(stride))
    shard[split_dim] = tuple(range(start, start + size) for start in starts)  # type: ignore[assignment]
    shape[split_dim] *= group.size()
    layout = Layout(tuple(shape), tuple(shard), False, "Megatron", _ranks(group))
    return replace(plain(parameter), layout=layout, mesh=(f"tp {group.size()}",))


def _zero3(parameter: Any) -> LocalParameter:
    """Adapt a ZeRO-3 parameter, whose weight is the optimizer's float32 copy.

    The padding at the end of the last rank's shard is left out.
    """
    from deepspeed.utils import safe_get_local_grad, safe_set_local_grad

    group = parameter.ds_process_group
    shard = parameter.ds_tensor
    optimizer = parameter._z3_optimizer
    start = dist.get_rank(group) * shard.numel()
    numel = max(0, min(shard.numel(), parameter.ds_numel - start))
    layout = _flat(parameter.ds_shape, start, numel, "DeepSpeed", group)
    if not parameter.requires_grad:
        return LocalParameter(parameter, shard[:numel], layout, lambda: None)
    weight = optimizer._get_fp32_opt_state_partition(parameter, True)[0].detach()

    def after_write() -> None:
        shard.copy_(weight)
        parameter.partition()  # This drops the gathered copy that a small parameter keeps.

    def gradient() -> Tensor:
        return safe_get_local_grad(parameter)[:numel]

    def write_back(values: Tensor) -> None:
        """In 16 bits or with offload, `safe_get_local_grad` returns a float32 copy."""
        padded = safe_get_local_grad(parameter)
        padded[:numel] = values
        safe_set_local_grad(parameter, padded)

    return LocalParameter(
        parameter, weight[:numel], layout, gradient, None, after_write, write_back
    )


def _zero1_or_2(parameter: Any) -> LocalParameter:
    """Adapt a ZeRO-1 or ZeRO-2 parameter.

    Every rank has the whole weight, but only the gradient of the fragment that it updates.
    """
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
    """Yield each original parameter of one wrapper, with the module and attribute it came from."""
    if (flat := fsdp._flat_param) is None:
        return
    for index, (origin, shard) in enumerate(
        zip(flat._param_infos, flat._shard_param_infos, strict=True)
    ):
        numel, offset = shard.numel_in_shard or 0, shard.offset_in_shard or 0
        start, group = shard.intra_param_start_idx, fsdp.process_group
        layout = _flat(flat._shapes[index], start, numel, "FSDP", group)
        part = slice(offset, offset + numel)
        if flat._params:  # The wrapper was made with use_orig_params=True.
            yield origin, replace(plain(flat._params[index]), layout=layout)
            continue

        def gradient(part: slice = part) -> Tensor | None:
            return None if flat.grad is None else flat.grad[part]

        yield origin, LocalParameter(flat, flat._local_shard[part], layout, gradient)


def by_kind(parameter: Tensor) -> LocalParameter:
    """Choose the adapter for a parameter from the attributes that its framework put on it."""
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
    """Treat a weight as unsharded if it is the whole parameter, or does not fit its layout."""
    layout, numel = found.layout, found.weight.numel()
    if numel == math.prod(layout.shape):
        return replace(found, layout=replace(layout, shard=(), flat=False))
    return found if numel == layout.local_numel else plain(found.parameter)


def local_parameters(model: nn.Module) -> dict[str, LocalParameter]:
    """Return this rank's part of each parameter, by its name in the plain model."""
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
    """Return the ranks over which a wrapper in `model` averages this rank's gradients."""
    found: set[int] = set()
    module: Any
    for module in model.modules():
        if isinstance(module, DDP | FSDP):
            found |= set(_ranks(module.process_group))
        elif isinstance(module, FSDPModule):
            state = vars(module._get_fsdp_state())
            # Older releases have one group. If neither name exists, this raises.
            several = state.get("_fsdp_param_groups")
            for group in [state["_fsdp_param_group"]] if several is None else several:
                found |= set(group.mesh_info.mesh.mesh.flatten().tolist() if group else ())
        elif group := vars(module).get("data_parallel_group"):  # This module is DeepSpeed's engine.
            found |= set(_ranks(group) if isinstance(group, dist.ProcessGroup) else ())
    return found


def wrapper_layouts(model: nn.Module) -> dict[int, dict[str, Any]]:
    """Map the id of each unsharded parameter to the `Layout` fields that its wrapper implies."""
    found: dict[int, dict[str, Any]] = {}
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        found = {id(parameter): {"wrapper": "DTensor"} for parameter in model.parameters()}
    for module in model.modules():  # Outer wrappers come first, and inner ones overrule them.
        if isinstance(module, DDP):
            ddp = {"wrapper": "DDP", "group": _ranks(module.process_group)}
            named, ignored = module.module.named_parameters(), module.parameters_to_ignore
            found |= {id(parameter): ddp for name, parameter in named if name not in ignored}
    return found
