"""What one process computes, with no wrapper and no compile: the reference and the calibration."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..observe import structure
from ..observe.store import Step, Stored
from ..plan import Plan
from ..seeding import seeded
from ..torch_private import map_tensors

# The relative size of a nudge: a few float32 roundings.
_NUDGE = 2.0**-20


class _StayInFloat64(TorchFunctionMode):
    """Keeps a model's own `.float()` and `torch.zeros(...)` from dropping back to float32."""

    def __enter__(self) -> Any:
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        torch.set_default_dtype(torch.float32)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


@dataclass(frozen=True)
class Computed:
    """One step. `losses` and `buffers` have an entry for each data-parallel rank."""

    losses: list[float]
    gradients: dict[str, Tensor | None]
    buffers: list[dict[str, Tensor]]


class OneProcess:
    """The plain model: in float64 if `exact`, and otherwise at the recipe's precision."""

    def __init__(self, plan: Plan, device: torch.device, *, exact: bool) -> None:
        self._plan, self._device, self._exact = plan, device, exact
        self._input_dtype = torch.float64 if exact else None
        self.model = plan.build_model().to(device)
        if exact:
            self.model.double()
        if plan.random:
            _stop_drawing(self.model)
        self.parameters = structure.parameters(self.model)
        self._first_buffers = _copy(structure.buffers(self.model))

    def cast_parameters(self, dtype: torch.dtype) -> None:
        """Compute with low-precision parameters and inputs, as a mixed-precision policy does."""
        self._input_dtype = dtype
        for parameter in self.parameters.values():
            parameter.data = parameter.data.to(dtype)

    @torch.no_grad()
    def load(self, weights: Mapping[str, Stored]) -> None:
        _assign(self.parameters, {n: w.load for n, w in weights.items()})

    def compute(self, step: int, before: list[Step] | None) -> Computed:
        """Take each rank's micro-batches in turn and average. `before` is the step before."""
        plan, ranks, accumulate = self._plan, self._plan.data_size(step), self._plan.loop.accumulate
        self.model.zero_grad()
        losses, buffers = [], []
        for rank in range(ranks):
            self._reset_buffers(before, rank * plan.settings.tp_size)
            total = 0.0
            for batch in plan.micro_batches(step, rank, self._device):
                inputs, targets = map_tensors(self._cast, batch)
                with seeded(step, rank), self._precision():
                    loss = plan.workload.loss(self.model(inputs), targets)
                (loss / (accumulate * ranks)).backward()
                total += loss.item() / accumulate
            losses.append(total)
            buffers.append(_copy(structure.buffers(self.model)))
        if plan.loop.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), plan.loop.clip_norm)
        gradients = {
            name: None if parameter.grad is None else parameter.grad.to_dense()
            for name, parameter in self.parameters.items()
        }
        return Computed(losses, gradients, buffers)

    def compute_nudged(self, step: int, before: list[Step] | None, sign: int) -> Computed:
        """`compute`, with every weight moved by a few roundings. The two signs move opposite ways,
        so an activation that sits on a ReLU's kink crosses it under one of them."""
        saved = _copy(self.parameters)
        with torch.no_grad(), seeded("nudge", step):
            for parameter in self.parameters.values():
                if parameter.is_floating_point():
                    parameter.add_(parameter * torch.randn_like(parameter), alpha=sign * _NUDGE)
        computed = self.compute(step, before)
        with torch.no_grad():
            _assign(self.parameters, {name: tensor.detach for name, tensor in saved.items()})
        return computed

    @torch.no_grad()
    def update(self, optimizer: torch.optim.Optimizer, step: Step, idle: set[str]) -> None:
        """Apply the gradients that a run recorded, so that their noise is not judged twice.

        `idle` parameters get none. Zeros in their place would let weight decay move them.
        """
        for name, parameter in self.parameters.items():
            stored = None if name in idle else step.gradients.get(name)
            fits = stored is not None and stored.shape == parameter.shape
            parameter.grad = stored.load().to(parameter) if stored and fits else None
        optimizer.step()
        self.model.zero_grad()

    @torch.no_grad()
    def _reset_buffers(self, before: list[Step] | None, rank: int) -> None:
        if before is None:
            sources = {name: tensor.detach for name, tensor in self._first_buffers.items()}
        else:
            stored = before[0 if before[0].shares_buffers or rank >= len(before) else rank].buffers
            sources = {name: tensor.load for name, tensor in stored.items()}
        _assign(structure.buffers(self.model), sources)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._input_dtype) if tensor.is_floating_point() else tensor

    def _precision(self) -> AbstractContextManager[Any]:
        return _StayInFloat64() if self._exact else self._plan.autocast()


def _copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _assign(targets: Mapping[str, Tensor], sources: Mapping[str, Callable[[], Tensor]]) -> None:
    """Copy what fits. The comparison reports a tensor that is missing or has another shape."""
    for name, target in targets.items():
        if name in sources and (source := sources[name]()).shape == target.shape:
            target.copy_(source)


def _stop_drawing(model: nn.Module) -> None:
    """Turn dropout off, but keep normalising by the batch as training does."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0  # cuDNN has no backward pass for an RNN in eval mode.
        elif not hasattr(module, "track_running_stats"):
            module.training = False
