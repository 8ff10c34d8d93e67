"""This module watches the operators of an eager run, and holds its random numbers equal.

What it sees names the cause when a gradient depends on how the batch is divided.
"""

import re
import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...core import torch_private
from ...core.by_name import Noise
from ...core.seeding import python_random_state
from ...core.system.paths import current_line
from ..inspection.digest import digest
from ..rank import Rank
from . import chance
from .modules import ModuleWatcher

_MEAN = 1  # This is how an operator is told reduction="mean".
_SUM = 2
_MIXING = "the mixing of samples"
_SELECTIONS = ("slice", "split", "split_with_sizes", "index", "index_select")
_WRAPPERS = re.compile(r"torch/distributed/(tensor|fsdp|pipelining)/|torch/nn/parallel/")


def _arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    declared = func._schema.arguments
    defaults = {one.name: one.default_value for one in declared if one.has_default_value()}
    return defaults | dict(zip((one.name for one in declared), args, strict=False)) | kwargs


def _is_in_a_wrapper() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    files = (
        frame.f_code.co_filename for frame, _ in frames if "forward" not in frame.f_code.co_name
    )
    return any(map(_WRAPPERS.search, files))


class OperationWatcher(TorchDispatchMode):
    """It acts from the first training batch on, and before that only inside a model's forward pass.

    The model is therefore built, and the data are read, with real random numbers.
    """

    supports_higher_order_operators = True

    def __init__(self, rank: Rank) -> None:
        super().__init__()
        self._rank, self._modules = rank, ModuleWatcher(rank)
        self._batch_size = self._means = 0
        self._python_state = b""
        rank.recorder.on_backward.append(self._end_micro_batch)

    def begin_batch(self, size: int) -> None:
        self._batch_size = size
        chance.reseed_python_and_numpy()
        self._python_state = python_random_state()

    def _end_micro_batch(self) -> None:
        self._means = 0
        if self._batch_size and self._python_state != python_random_state():
            self._rank.operations.held.add("random numbers")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rank = kwargs or {}, self._rank
        if rank.passes.is_fetching or not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        name, first = func._schema.name.partition("::")[2], args[0] if args else None
        is_holding = (
            bool(self._batch_size or self._modules.depth) and not rank.recorder.graphs.updating
        )
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            given = _arguments(func, args, kwargs)

            def draw() -> Any:
                return self._note_noise(name, given, func(*args, **kwargs))

            if not is_holding:
                return draw()
            rank.operations.held.add(_MIXING if name == "randperm" else "random numbers")
            return chance.draw_evenly(name, given, draw)
        if name in ("flip", "roll") and self._mixes_samples(_arguments(func, args, kwargs)):
            rank.operations.held.add(_MIXING)
            return args[0].clone()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point() and self._modules.depth:
            rank.operations.low_precision |= result.element_size() < 4
        if torch_private.in_backward() or torch_private.is_being_traced():
            return result
        if name in _SELECTIONS:
            self._note_selection(first, result[0] if type(result) is list and result else result)
        if "c10d" in func.namespace:
            self._note_collective(name, torch_private.tensors_in(args))
        elif isinstance(first, Tensor) and first.requires_grad and torch.is_grad_enabled():
            value = result[0] if type(result) is tuple and result else result
            # A script may count its FLOPs with a model on the meta device, which has no values.
            if type(value) is Tensor and value.numel() == 1 and not value.is_meta:
                self._note_reduction(name, _arguments(func, args, kwargs), first, result)
        return result

    def _mixes_samples(self, given: dict[str, Any]) -> bool:
        """Mixup and CutMix often pair the batch with itself, reversed or shifted by one."""
        tensor = given["self"]
        is_batch = tensor.dim() and len(tensor) == self._batch_size and not tensor.requires_grad
        return bool(is_batch) and list(given["dims"]) == [0]

    def _note_noise(self, name: str, given: dict[str, Any], result: Any) -> Any:
        """Dropout and stochastic depth draw uniform numbers inside a model, and are left out."""
        is_noise = "normal" in name or "randn" in name
        is_noise |= name in ("rand", "rand_like") and not self._modules.depth
        if is_noise and type(result) is Tensor and result.dim() > 1 and result.numel() >= 8:
            size = self._batch_size or self._modules.batch_size
            if len(result) == size and not self._rank.recorder.graphs.updating:
                noise = Noise(digest(result) or "", given.get("generator") is not None)
                self._rank.operations.noise.setdefault(current_line(), noise)
        return result

    def _note_selection(self, whole: Any, part: Any) -> None:
        if type(whole) is type(part) is Tensor and whole.dim() == part.dim() > 0:
            size = self._batch_size or self._modules.batch_size
            if whole.size(0) == size and 0 < part.size(0) < size and torch.is_grad_enabled():
                self._rank.operations.takes_rows = True

    def _note_collective(self, name: str, tensors: list[Tensor]) -> None:
        floats = [one for one in tensors if one.is_floating_point() and one.numel() > 1]
        if not floats or _is_in_a_wrapper():
            return
        if "gather" in name and all(one.dim() > 1 for one in floats):
            self._rank.operations.gather_line = current_line()
        elif re.search("all_?reduce", name):
            self._rank.operations.all_reduce_line = current_line()

    def _note_reduction(self, name: str, given: dict[str, Any], terms: Tensor, result: Any) -> None:
        operations, other, count = self._rank.operations, given.get("other"), None
        if name == "sum" or given.get("reduction") == _SUM:
            operations.sum_line = current_line()
        elif name.startswith("nll_loss") and given["reduction"] == _MEAN:
            count = float(result[1])  # This is the weight of the targets that are not ignored.
        elif name == "mean" or given.get("reduction") == _MEAN:
            count = float(terms.numel())
        elif name in ("div", "div_", "mul", "mul_") and isinstance(other, int | float) and other:
            count = float(other if "div" in name else 1 / other)
            operations.constant_divisors.add(count)
        elif "div" in name and type(other) is Tensor and not other.requires_grad:
            count = float(other)
        if count is not None:
            self._means += 1
            operations.counts.setdefault((current_line(), self._means), []).append(count)
