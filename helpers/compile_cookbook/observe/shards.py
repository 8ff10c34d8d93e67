"""Whole tensors from sharded ones. These are collectives: every rank must make the same calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from .. import torch_private
from . import structure, zero
from .store import Stored

Store = Callable[[Tensor], Stored]


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _as_sharded(tensor: Tensor, parameter: Tensor) -> Tensor:
    """`tensor`, which is `parameter` or its gradient, as a DTensor if it is only a shard."""
    if getattr(parameter, "tensor_model_parallel", False):  # Megatron's mark.
        from megatron.core.parallel_state import get_tensor_model_parallel_group

        group, dimension = get_tensor_model_parallel_group(), vars(parameter)["partition_dim"]
        ranks = DeviceMesh.from_group(group, tensor.device.type, mesh_dim_names=("tp",))
        return DTensor.from_local(tensor.detach(), ranks, [Shard(dimension)])
    return torch_private.as_sharded(tensor, parameter)


def _weight(parameter: Tensor) -> Tensor:
    if zero.manages(parameter):
        return zero.weight(parameter)
    return _whole(_as_sharded(parameter, parameter))


def _gradient(parameter: Tensor, store: Store) -> Stored | None:
    if zero.manages(parameter):
        return None if (gradient := zero.gradient(parameter)) is None else store(gradient)
    if parameter.grad is None:
        if isinstance(view := _as_sharded(parameter, parameter), DTensor):
            view.full_tensor()  # A peer that does have this gradient is gathering it now.
        return None
    return store(_whole(_as_sharded(parameter.grad, parameter)))


def _unflattened(
    model: nn.Module, *, writeback: bool = False, with_grads: bool = False
) -> AbstractContextManager[object]:
    if not any(isinstance(module, FSDP) for module in model.modules()):
        return nullcontext()
    return FSDP.summon_full_params(model, writeback=writeback, with_grads=with_grads)


@contextmanager
def _gradients_as_weights(model: nn.Module) -> Iterator[None]:
    saved = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
    for parameter, _ in saved:
        parameter.copy_(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
    yield
    for parameter, weight in saved:
        parameter.copy_(weight)


def weights(model: nn.Module, store: Store) -> dict[str, Stored]:
    with _unflattened(model):
        return {name: store(_weight(p)) for name, p in structure.parameters(model).items()}


def gradients(model: nn.Module, store: Store) -> dict[str, Stored | None]:
    if torch_private.has_flat_parameters(model):
        # Without use_orig_params, FSDP gathers weights but refuses to gather gradients.
        with _gradients_as_weights(model):
            return {**weights(model, store)}
    with _unflattened(model, with_grads=True):
        return {name: _gradient(p, store) for name, p in structure.parameters(model).items()}


def load(model: nn.Module, whole: dict[str, Stored]) -> None:
    """Give each parameter this rank's part of the tensor with its name, where that fits."""
    with _unflattened(model, writeback=True):
        for name, parameter in structure.parameters(model).items():
            if zero.manages(parameter) and name in whole:
                zero.load(parameter, whole[name].load())
                continue
            target = _as_sharded(parameter, parameter)
            if name not in whole or whole[name].shape != target.shape:
                continue
            source = whole[name].load()
            if isinstance(target, DTensor):
                layout = target.device_mesh, target.placements
                source = distribute_tensor(source, *layout, src_data_rank=None).to_local()
                target = target.to_local()
            target.copy_(source)


def held_elements(model: nn.Module) -> int:
    """How many parameter elements this rank keeps between steps."""
    return sum(
        p.to_local().numel() if isinstance(p, DTensor) else zero.held_elements(p)
        for p in model.parameters()
    )


def mesh(model: nn.Module) -> str:
    """The dimensions that parameters are laid out over, such as `dp 2 × tp 2`."""
    views = (_as_sharded(parameter, parameter) for parameter in model.parameters())
    meshes = [view.device_mesh for view in views if isinstance(view, DTensor)]
    if not meshes:
        return ""
    widest = max(meshes, key=lambda found: found.ndim)
    names = widest.mesh_dim_names or [""] * widest.ndim
    sizes = zip(names, widest.shape, strict=True)
    return " × ".join(f"{name} {size}".strip() for name, size in sizes)
