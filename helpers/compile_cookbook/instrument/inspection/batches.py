"""This module computes a digest of the inputs to each step's forward passes."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ...core import torch_private
from ...core.seeding import torch_random_state
from .digest import digest

# The inputs of this many module calls are read in each forward pass. The first call is not enough,
# because a model may take its own part of a batch that all ranks share.
_MAX_CALLS = 16


class Batches:
    """This class hashes the inputs of modules until the model draws a random number.

    Later inputs are ignored, because dropout makes them differ even when the batches are equal.
    """

    def __init__(self) -> None:
        self.steps: list[str] = []
        self.first_input, self.random_forward = "", False
        # These are the ids of the modules that ran with gradients enabled.
        self.called: set[int] = set()
        self._seen: list[str] = []
        self._depth = self._calls_left = 0
        self._random_state: list[bytes] = []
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
            # A module without parameters is an augmentation or a loss, and not a model.
            trains = torch.is_grad_enabled() and next(module.parameters(), None) is not None
            self._calls_left = _MAX_CALLS if trains and not torch_private.in_backward() else 0
            self._random_state = torch_random_state() if self._calls_left else []
        if self._calls_left and self._random_state == torch_random_state():
            self._calls_left -= 1
            self._seen += filter(None, map(digest, torch_private.tensors_in(args)))
            self.first_input = self.first_input or "".join(self._seen)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch_private.is_being_traced():
            return
        self._depth = max(0, self._depth - 1)
        if not self._depth and self._random_state and self._random_state != torch_random_state():
            self.random_forward = True
            if type(output) is Tensor and output.grad_fn and output.dim() > 1:
                output.register_hook(self._note_rows)

    def _note_rows(self, gradient: Tensor | None) -> None:
        """Add to the digest which rows of the output received a gradient.

        Ranks may share one input, such as the whole graph of a GNN, and each train on different
        rows of the output.
        """
        if gradient is not None and gradient.layout == torch.strided:
            self._seen.append(digest(gradient.flatten(1).any(1).cumsum(0)) or "")

    def end_step(self) -> None:
        seen, self._seen = "".join(self._seen), []
        self.steps.append(seen and hashlib.sha256(seen.encode()).hexdigest())
