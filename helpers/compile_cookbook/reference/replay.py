"""Computing a recipe's steps in one process, with no wrapper and no torch.compile.

The reference runs in float64. The calibration runs at the recipe's own precision, and its distance
from the reference shows how much rounding matters.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.formats.results import TOTAL_NORM
from ..core.recording import Step, Table, in_memory
from ..core.seeding import seeded
from ..core.torch_private import map_tensors
from ..instrument.model import structure
from ..judge.assemble import Whole, assemble, seen_from
from ..workloads.plan import Plan

# `compute_nudged` moves weights by this relative amount, which is a few float32 rounding errors.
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


class OneProcess:
    """The plain model: in float64 if `exact`, and otherwise at the recipe's precision."""

    def __init__(self, plan: Plan, device: torch.device, *, exact: bool) -> None:
        self._plan, self._device, self._exact = plan, device, exact
        self._input_dtype = torch.float64 if exact else None
        self.model = plan.build_model().to(device)
        if exact:
            self.model.double()
        if plan.random:
            _turn_off_dropout(self.model)
        self.parameters = structure.parameters(self.model)
        self._first_buffers = _copy(structure.buffers(self.model))

    def cast_parameters(self, dtype: torch.dtype) -> None:
        """Compute with low-precision parameters and inputs, as a mixed-precision policy does."""
        self._input_dtype = dtype
        for parameter in self.parameters.values():
            parameter.data = parameter.data.to(dtype)

    def load(self, ranks: Sequence[Step], rank: int = 0) -> None:
        """Load the weights that `rank` had after a step."""
        _assign(self.parameters, seen_from(rank, assemble([step.weights for step in ranks])))

    def compute(self, number: int, previous: Sequence[Step] | None) -> list[Step]:
        """Return what each rank should record in this step.

        Every rank's micro-batches are run in turn, and their gradients are averaged.
        """
        plan, accumulate = self._plan, self._plan.loop.accumulate
        groups = plan.topology(number).data_groups
        self.model.zero_grad()
        found: dict[int, tuple[float, Table]] = {}
        for data_rank, group in enumerate(groups):
            self._reset_buffers(previous, group)
            total = 0.0
            for batch in plan.micro_batches(number, data_rank, self._device):
                inputs, targets = map_tensors(self._cast, batch)
                with seeded(number, data_rank), self._precision():
                    outputs = plan.interface.forward(self.model, inputs)
                    loss = plan.workload.loss(outputs, targets)
                (loss / (accumulate * len(groups))).backward()
                total += loss.item() / accumulate
            found |= dict.fromkeys(group, (total, in_memory(_copy(structure.buffers(self.model)))))
        unclipped: Table = {}
        if plan.loop.clip_norm is not None:
            norm = nn.utils.clip_grad_norm_(self.parameters.values(), plan.loop.clip_norm)
            unclipped = in_memory({TOTAL_NORM: norm.reshape(1).cpu()})
        gradients = in_memory(
            {n: None if p.grad is None else p.grad.to_dense() for n, p in self.parameters.items()}
        )
        return [
            Step(loss, gradients, buffers=buffers, unclipped=unclipped)
            for _, (loss, buffers) in sorted(found.items())
        ]

    def compute_nudged(self, number: int, previous: Sequence[Step] | None, sign: int) -> list[Step]:
        """Run `compute` with every weight moved by a few rounding errors.

        The two values of `sign` move the weights in opposite directions, so an activation that sits
        at a ReLU's kink crosses it under one of them.
        """
        saved = _copy(self.parameters)
        with torch.no_grad(), seeded("nudge", number):
            for parameter in self.parameters.values():
                if parameter.is_floating_point():
                    parameter.add_(parameter * torch.randn_like(parameter), alpha=sign * _NUDGE)
        computed = self.compute(number, previous)
        _assign(self.parameters, saved)
        return computed

    @torch.no_grad()
    def update(
        self,
        optimizer: torch.optim.Optimizer,
        ranks: Sequence[Step],
        idle: set[str],
        rank: int,
        mode: AbstractContextManager[Any],
    ) -> Step:
        """Step the optimizer with a run's recorded gradients, so that their noise is judged only
        once.

        The `idle` parameters get no gradient. Zeros would let weight decay move them. The
        optimizer steps inside `mode`.
        """
        before = {} if self._exact else _copy(self.parameters)
        recorded = seen_from(rank, assemble([step.gradients for step in ranks]))
        for name, parameter in self.parameters.items():
            gradient = recorded[name].load() if name in recorded and name not in idle else None
            fits = gradient is not None and gradient.shape == parameter.shape
            parameter.grad = gradient.to(parameter) if gradient is not None and fits else None
        with mode:
            optimizer.step()
        self.model.zero_grad()
        return Step(weights=in_memory(self.parameters), before=in_memory(before))

    def _reset_buffers(self, previous: Sequence[Step] | None, group: list[int]) -> None:
        """Give the model the buffers with which the ranks in `group` start the step."""
        if previous is None:
            _assign(structure.buffers(self.model), self._first_buffers)
            return
        from_first = previous[0].conditions.broadcasts_buffers or group[-1] >= len(previous)
        ranks = previous[:1] if from_first else [previous[rank] for rank in group]
        _assign(structure.buffers(self.model), seen_from(0, assemble([s.buffers for s in ranks])))

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._input_dtype) if tensor.is_floating_point() else tensor

    def _precision(self) -> AbstractContextManager[Any]:
        return _StayInFloat64() if self._exact else self._plan.autocast()


def _copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@torch.no_grad()
def _assign(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor | Whole]) -> None:
    """Copy what fits. The comparison reports a tensor that is missing or has another shape."""
    for name, target in targets.items():
        found = sources.get(name)
        source = found.load() if isinstance(found, Whole) else found
        if source is not None and source.shape == target.shape:
            target.copy_(source)


def _turn_off_dropout(model: nn.Module) -> None:
    """Turn dropout off, but keep normalising by the batch as training does."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0  # cuDNN has no backward pass for an RNN in eval mode.
        elif not hasattr(module, "track_running_stats"):
            module.training = False
