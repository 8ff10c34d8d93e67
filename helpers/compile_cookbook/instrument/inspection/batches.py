"""A digest of what each step's forward passes were given."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ...core import torch_private
from ...core.seeding import torch_random_state
from .digest import digest

_CALLS = 16  # Of a forward pass. A model may take its own part of a batch that all ranks share.


class Batches:
    """Inputs count until the model draws a random number, since dropout makes equal ones differ."""

    def __init__(self) -> None:
        self.steps: list[str] = []
        self.first_input, self.random_forward = "", False
        self.called: set[int] = set()  # The modules that ran with gradients on, by id.
        self._seen: list[str] = []
        self._depth = self._calls = 0
        self._state: list[bytes] = []
        torch_private.allow_global_hooks()
        register_module_forward_pre_hook(self._enter)
        register_module_forward_hook(self._leave, always_call=True)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if torch_private.is_being_traced():
            return
        self._depth += 1
        if torch.is_grad_enabled():
            self.called.add(id(module))
        if self._depth == 1:
            # A module with no parameters is an augmentation or a loss, and no model.
            trains = torch.is_grad_enabled() and next(module.parameters(), None) is not None
            self._calls = _CALLS if trains and not torch_private.in_backward() else 0
            self._state = torch_random_state() if self._calls else []
        if self._calls and self._state == torch_random_state():
            self._calls -= 1
            self._seen += filter(None, map(digest, torch_private.tensors_in(args)))
            self.first_input = self.first_input or "".join(self._seen)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch_private.is_being_traced():
            return
        self._depth = max(0, self._depth - 1)
        if not self._depth and self._state and self._state != torch_random_state():
            self.random_forward = True
            if type(output) is Tensor and output.grad_fn and output.dim() > 1:
                output.register_hook(self._note_rows)

    def _note_rows(self, gradient: Tensor | None) -> None:
        """Ranks may share their input, such as a whole graph, and each take other rows of it."""
        if gradient is not None and gradient.layout == torch.strided:
            self._seen.append(digest(gradient.flatten(1).any(1).cumsum(0)) or "")

    def end_step(self) -> None:
        seen, self._seen = "".join(self._seen), []
        self.steps.append(seen and hashlib.sha256(seen.encode()).hexdigest())
