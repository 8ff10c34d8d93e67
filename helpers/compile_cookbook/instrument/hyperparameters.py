"""This module records the hyperparameters, such as the learning rate, that each step used."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core import patches
from ..core.recording import Hyperparameter, Hyperparameters, OptimizerGroup
from .model.models import live
from .recorder import OpenStep, Recorder


def numbers_in(group: Mapping[str, Any]) -> dict[Hyperparameter, Any]:
    """Return the numbers in a parameter group.

    A tensor is copied, because a scheduler changes it in place. It is not read yet, because that
    would split an XLA graph or break the capture of a CUDA graph.
    """
    found: dict[Hyperparameter, Any] = {}
    for key, entry in group.items():
        if key == "params":
            continue
        is_sequence = isinstance(entry, tuple | list)
        for index, value in enumerate(entry) if is_sequence else [(None, entry)]:
            if isinstance(value, Tensor) and value.numel() == 1:
                found[key, index] = value.detach().clone()
            elif isinstance(value, Real) and not isinstance(value, bool):
                found[key, index] = value
    return found


def plain_numbers(values: Mapping[Hyperparameter, Any]) -> dict[Hyperparameter, float]:
    """Turn tensors and NumPy's scalars into Python's numbers."""
    return {key: one.item() if hasattr(one, "item") else one for key, one in values.items()}


# For each parameter group of one optimizer, this has the ids of its parameters and its numbers.
_Groups = list[tuple[list[int], dict[Hyperparameter, Any]]]


def _groups(optimizer: Optimizer) -> _Groups:
    groups = vars(optimizer).get("param_groups", [])
    return [(list(map(id, group["params"])), numbers_in(group)) for group in groups]


class HyperparameterWatcher:
    """This class reads the parameter groups of each optimizer just before it steps.

    Inside a compiled step that would add a guard or a graph break, so the hook does nothing there.
    The groups are therefore also read when the step's batch is handed out, when its gradients are
    recorded, and when it ends. A loop may change the rate between any two of those moments.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._optimizers = weakref.WeakValueDictionary[int, Optimizer]()
        self._stepped: dict[int, _Groups] = {}  # The keys are the ids of the optimizers.
        self._at_batch: dict[int, _Groups] = {}
        self._at_gradients: dict[int, _Groups] = {}
        self._differs_from_scheduler = False

        @patches.around(Optimizer, "__init__", patches.Layer.OBSERVER)
        def watched_init(init: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            self._optimizers[id(optimizer)] = optimizer

        @patches.around(recorder.graphs, "begin_step", patches.Layer.OBSERVER)
        def watched_batch(begin_step: Callable[[], None]) -> None:
            self._at_batch = self._read()
            begin_step()

        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if not torch.compiler.is_compiling():
                self._note_step(optimizer)

        register_optimizer_step_pre_hook(before_step)
        recorder.on_begin.append(self._begin)
        recorder.on_end.append(self._end)

    @torch.compiler.disable
    def _note_step(self, optimizer: Optimizer) -> None:
        self._stepped[id(optimizer)] = _groups(optimizer)
        self._differs_from_scheduler |= _differs_from_scheduler(optimizer)

    @torch.compiler.disable
    def _read(self) -> dict[int, _Groups]:
        return {key: _groups(optimizer) for key, optimizer in self._optimizers.items()}

    def _begin(self, step: OpenStep) -> None:
        self._at_gradients = self._read()

    def _end(self, number: int, step: OpenStep, activity: object) -> None:
        names = defaultdict(list)  # One flat parameter of FSDP1 has several names.
        for name, local in step.parameters.items():
            names[id(local.parameter)].append(name)
        at_end = self._read()
        readings = []
        for moment in (self._at_batch, self._at_gradients, at_end):
            others = [moment.get(key, at_end[key]) for key in at_end if key not in self._stepped]
            readings.append(
                [
                    OptimizerGroup(
                        position,
                        frozenset(name for key in ids for name in names[key]),
                        plain_numbers(values),
                    )
                    for groups in [*self._stepped.values(), *others]
                    for position, (ids, values) in enumerate(groups)
                ]
            )
        count = _scheduler_steps(readings[-1])
        step.hyperparameters = Hyperparameters(readings, count, self._differs_from_scheduler)
        self._stepped, self._at_batch, self._differs_from_scheduler = {}, at_end, False


def _differs_from_scheduler(optimizer: Optimizer) -> bool:
    """Return whether the optimizer has schedulers, and its rates are those of none of them."""
    groups = vars(optimizer).get("param_groups", [])
    rates = [group.get("lr") for group in groups if "initial_lr" in group]
    if not rates or any(isinstance(rate, Tensor) for rate in rates):
        return False
    own = (vars(one) for one in live(LRScheduler) if vars(one).get("optimizer") is optimizer)
    computed = [state["_last_lr"] for state in own if "_last_lr" in state]
    return bool(computed) and rates not in computed


def _scheduler_steps(groups: Sequence[OptimizerGroup]) -> int | None:
    """Return how far the schedulers have counted. SequentialLR counts further than its parts."""
    if not any(("initial_lr", None) in group.values for group in groups):
        return None
    counts = (vars(scheduler).get("last_epoch") for scheduler in live(LRScheduler))
    return max((count for count in counts if count is not None), default=None)
