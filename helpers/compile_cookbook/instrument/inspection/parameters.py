"""This module finds parameters that are never updated and tensors that were never initialised."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...core import patches, torch_private
from ..model import structure
from ..model.adapters import LocalParameter, has_values, local
from ..model.models import Models, live, outermost_modules
from ..recorder import OpenStep
from .digest import digest

_UNSET = 7 / 2**15  # This value marks uninitialised memory. bf16 and fp16 represent it exactly.


def mark_empty_tensors() -> None:
    """Make `to_empty` fill tensors with a recognisable value instead of arbitrary memory."""

    @patches.around(nn.Module, "to_empty", patches.Layer.CHANGE)
    def marking(to_empty: Any, self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        found, recurse = to_empty(self, *args, **kwargs), kwargs.get("recurse", True)
        with torch.no_grad():
            for tensor in (*self.parameters(recurse), *self.buffers(recurse)):
                if _can_be_marked(local(tensor)):
                    local(tensor).fill_(_UNSET)
        return found


def _can_be_marked(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.is_floating_point() and tensor.element_size() > 1 and has_values(tensor)


def uninitialised(models: Models, parameters: Mapping[str, LocalParameter]) -> Iterator[str]:
    """Yield the names of the tensors that still hold the value from `mark_empty_tensors`."""
    tensors = {name: one.weight for name, one in parameters.items()}
    for name, tensor in (tensors | models.buffers(saved_only=False)).items():
        if _can_be_marked(tensor) and tensor.numel() and bool((tensor == _UNSET).all()):
            yield name


class NeverUpdated:
    """This class finds parameters that get gradients, but are in no optimizer and never change."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._found: dict[int, tuple[str, Tensor]] = {}
        self._digests: defaultdict[int, list[str | None]] = defaultdict(list)
        self._master_weights: dict[int, int] = {}
        self.stale = 0

    def look(self, step: OpenStep) -> None:
        """Take a digest of each parameter that has a gradient and no optimizer."""
        if torch_private.in_backward():
            return
        known = {id(one.parameter): name for name, one in step.parameters.items()}
        in_modules: dict[int, tuple[str, Tensor]] = {}
        for root in outermost_modules():
            kind = type(structure.plain_modules(root)[0][1]).__name__
            for name, parameter in structure.parameters(root).items():
                label = known.get(id(parameter), f"{name} of {kind}")
                in_modules.setdefault(id(parameter), (label, parameter))
        alone = (p for p in live(nn.Parameter) if type(p) is nn.Parameter)
        others = {id(p): (f"one of shape {tuple(p.shape)} in no module", p) for p in alone}
        for key, (name, parameter) in (others | in_modules).items():
            has_gradient = (
                parameter.is_leaf and parameter.requires_grad and parameter.grad is not None
            )
            if (has_gradient or key in self._found) and not self._models.is_optimized(parameter):
                self._found[key] = name, parameter
                self._digests[key].append(digest(parameter))
        outside_modules = [
            tensor for tensor in self._models.optimized() if id(tensor) not in in_modules
        ]
        self._master_weights |= {id(p): p.numel() for p in outside_modules if p.grad is not None}
        self.stale = sum(id(tensor) not in self._master_weights for tensor in outside_modules)

    def names(self) -> tuple[str, ...]:
        """Return the names of the parameters that were never updated."""
        idle = [
            (name, parameter)
            for key, (name, parameter) in self._found.items()
            if not self._models.is_optimized(parameter)
            if len(seen := self._digests[key]) > 1 and seen[0] and len(set(seen)) == 1
        ]
        # An optimizer may update float32 master copies by less than the model's own weights can
        # show. A parameter is not reported if it seems to have such a copy, alone or in a flat
        # buffer.
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        copies, sizes = list(self._master_weights.values()), [p.numel() for _, p in idle]
        flat = any(sum(sizes) <= n * sum(copies) < 1.05 * sum(sizes) for n in (1, ranks))
        return () if flat else tuple(name for name, p in idle if p.numel() not in copies)
