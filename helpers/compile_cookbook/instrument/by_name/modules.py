"""This module records what enters an eager run's models, and the size of each module's output."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

from ...core import torch_private
from .. import summary
from ..rank import Rank
from ..recorder import OpenStep


class ModuleWatcher:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.depth = self.batch_size = 0
        self._awaits_input = False
        self._outputs: dict[int, tuple[float, int]] = {}  # The keys are the ids of modules.
        torch_private.allow_global_hooks()
        register_module_forward_pre_hook(self._enter)
        register_module_forward_hook(self._leave, always_call=True)
        rank.recorder.on_updated.append(self._name_outputs)

    def _is_training(self) -> bool:
        is_real = not (torch_private.in_backward() or torch_private.is_being_traced())
        return torch.is_grad_enabled() and is_real and not self._rank.passes.is_fetching

    @_disable_current_modes()
    def _enter(self, module: nn.Module, args: Any) -> None:
        if not self.depth:
            self._awaits_input = next(module.parameters(), None) is not None
        self.depth += 1
        if not (self._awaits_input and self._is_training()):
            return
        values = next(filter(Tensor.dim, torch_private.tensors_in(args)), None)
        if values is not None and (values := summary.readable(values)) is not None:
            self._awaits_input, self.batch_size = False, len(values)
            rows = values.reshape(len(values), -1)
            # One run may cast its inputs to 16 bits where the other does not.
            rows = (rows.bfloat16() if rows.is_floating_point() else rows).cpu().double()
            digests = (hashlib.sha256(row.tobytes()).hexdigest()[:16] for row in rows.numpy())
            self._rank.operations.input_rows += digests
            self._rank.operations.input_shapes.add(tuple(values.shape[1:]))

    @_disable_current_modes()
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.depth = max(0, self.depth - 1)
        if not (isinstance(output, Tensor) and output.dim() > 1 and self._is_training()):
            return
        if isinstance(output, DTensor) and any(one.is_partial() for one in output.placements):
            return
        if output.is_floating_point() and (values := summary.readable(output)) is not None:
            squares, count = self._outputs.get(id(module), (0.0, 0))
            squares += float(torch.linalg.vector_norm(values, dtype=torch.float32)) ** 2
            self._outputs[id(module)] = squares, count + values.numel()

    def _name_outputs(self, step: OpenStep) -> None:
        """The models are known only once their optimizer has stepped."""
        names = {id(one): name for name, one in self._rank.recorder.models.named_modules().items()}
        outputs, self._outputs = self._outputs, {}
        self._rank.operations.outputs = {
            names[key]: outputs[key] for key in outputs if key in names
        }
