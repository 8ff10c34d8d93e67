"""This module records the state that a script must restore when it resumes."""

import os
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import lr_scheduler

from ...core.errors import observing
from ...core.system.paths import current_line
from ...core.training import SampledTensor, Snapshot, StatePart
from ...launch.in_rank.worker import own_rank
from .. import summary
from ..model.models import live
from ..optimizers import Optimizers
from ..recorder import OpenStep, Recorder
from ..saving import file_name, watch_loading, watch_saving

_NUMBERS = 64
# These schedulers compute the next rate from the optimizer's rate alone, and so need no state.
_WITHOUT_STATE = (lr_scheduler.ExponentialLR, lr_scheduler.MultiplicativeLR)


def _numbers(values: Tensor) -> bytes:
    numbers = np.frombuffer(summary.sample(values).numbers)
    return numbers[:: (1 + len(numbers) // _NUMBERS) | 1].tobytes()


def _sampled(part: StatePart, name: str, tensor: Tensor | None) -> SampledTensor | None:
    if tensor is None or (values := summary.readable(tensor)) is None:
        return None
    return SampledTensor(part, name, tuple(values.shape), _numbers(values))


def _position(scheduler: Any) -> tuple[float, ...]:
    """A script may build a LambdaLR again with an offset, so its next rates say where it is."""
    if not isinstance(scheduler, lr_scheduler.LambdaLR):
        return (float(scheduler.last_epoch),)
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    return tuple(float(base * factor(scheduler.last_epoch + 1)) for base, factor in pairs)


@dataclass(eq=False)
class _Copy:
    """A tensor that has a weight's shape, and that no optimizer holds. It may be an average."""

    tensor: weakref.ref[Tensor]
    shape: torch.Size
    is_parameter: bool
    numbers: bytes
    changes: list[bool] = field(default_factory=list)  # One entry for each later step.

    @property
    def is_moving(self) -> bool | None:
        """A tensor in no module counts only if it changes in every step, since it may also be
        what is left of a loaded checkpoint, or a copy of the best weights so far."""
        if self.is_parameter:
            return any(self.changes) or None
        return all(self.changes) if self.changes else None


def _predecessor(gone: list[_Copy], numbers: bytes) -> _Copy | None:
    """An average such as `0.9 * average + 0.1 * weight` is a new tensor in every step."""
    values = np.frombuffer(numbers)
    for old in (old for old in gone if len(old.numbers) == len(numbers)):
        if np.linalg.norm(np.frombuffer(old.numbers) - values) < 0.3 * np.linalg.norm(values):
            gone.remove(old)
            return old
    return None


class Snapshots:
    """It takes a snapshot before the first update. For each step in `saved_after`, it takes one
    when this rank saves, and one before the next update."""

    def __init__(
        self, recorder: Recorder, optimizers: Optimizers, saved_after: Collection[int]
    ) -> None:
        self._recorder, self._optimizers, self._saved_after = recorder, optimizers, saved_after
        self._taken: list[tuple[Snapshot, list[tuple[SampledTensor, _Copy]]]] = []
        self._files_read: dict[str, str] = {}
        self._last_look = -1
        self._names: dict[int, str] = {}
        self._copies: dict[int, _Copy] = {}
        self.updates_seen = 0
        recorder.on_gradients.append(self._before_update)
        recorder.on_end.append(self._end_step)
        watch_saving(self._saving)
        watch_loading(self._loading)

    def _loading(self, file: object) -> None:
        if not self._taken and (name := file_name(file)):
            self._files_read[os.path.abspath(name)] = current_line()
            self._recorder.store.put("files_read", own_rank(), 0, self._files_read)

    @torch.no_grad()
    def _saving(self, saved: object, file: object) -> None:
        steps = len(self._recorder.losses)
        if self._taken and steps in self._saved_after and self._taken[-1][0].after_step != steps:
            with observing():
                self._look_at_copies(counts_changes=False)
                self._take(steps)
                self._write()

    def _before_update(self, step: OpenStep, names: list[str]) -> None:
        steps = len(self._recorder.losses)
        if not step.follows_backward or steps == self._last_look:
            return
        self._last_look, self._names = steps, step.names
        self.updates_seen += 1
        self._look_at_copies()
        if not self._taken or steps in self._saved_after:
            schedulers = self._optimizers.schedulers().items()
            self._take(
                steps if self._taken else 0,
                rates=tuple(one.rate or 0.0 for one in self._optimizers.stepping),
                positions={
                    name: _position(one)
                    for name, one in schedulers
                    if not isinstance(one, _WITHOUT_STATE)
                },
            )

    def _end_step(self, number: int, step: OpenStep, activity: object) -> None:
        if self._taken and (last := self._taken[-1][0]).rates is not None and last.loss is None:
            self._taken[-1] = replace(last, loss=self._recorder.losses[-1]), self._taken[-1][1]
        self._write()

    def _trained(self) -> Iterator[tuple[StatePart, str, Tensor]]:
        """Yield each tensor that an optimizer updates, and each tensor of an optimizer's state."""
        for optimizer in self._optimizers.all():
            for group in vars(optimizer).get("param_groups", []):
                for parameter in group["params"]:
                    name = self._names.get(id(parameter), "a parameter")
                    yield "weights", name, parameter
                    for key, value in vars(optimizer).get("state", {}).get(parameter, {}).items():
                        if isinstance(value, Tensor):
                            yield "optimizer", f"{key} of {name}", value

    def _look_at_copies(self, *, counts_changes: bool = True) -> None:
        trained = list(self._trained())
        weights = [tensor for part, _, tensor in trained if part == "weights"]
        owned = [*(tensor for *_, tensor in trained), *(one.grad for one in weights)]
        known = (summary.readable(one) for one in owned if one is not None)
        addresses = {values.data_ptr() for values in known if values is not None}
        shapes = {one.shape for one in weights if one.dim() > 1}
        before, self._copies, gone = self._copies, {}, defaultdict(list)
        for old in (old for old in before.values() if old.tensor() is None):
            gone[old.shape].append(old)
        for tensor in live(Tensor):
            if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.shape not in shapes:
                continue
            values = summary.readable(tensor) if tensor.is_floating_point() else None
            if values is None or tensor.grad_fn or values.data_ptr() in addresses:
                continue
            numbers, copy = _numbers(values), before.get(id(tensor))
            if copy is None or copy.tensor() is not tensor:
                copy = _predecessor(gone[tensor.shape], numbers)
            if copy:
                copy.tensor = weakref.ref(tensor)
                if counts_changes:
                    copy.changes.append(numbers != copy.numbers)
                    copy.numbers = numbers
            else:
                is_parameter = isinstance(tensor, nn.Parameter)
                copy = _Copy(weakref.ref(tensor), tensor.shape, is_parameter, numbers)
            self._copies[id(tensor)] = copy

    def _take(self, after_step: int, **fields: Any) -> None:
        scalers = (one for one in live(GradScaler) if one.is_enabled())
        snapshot = Snapshot(
            after_step,
            tuple(filter(None, (_sampled(*one) for one in self._trained()))),
            tuple(sorted((one.get_scale(), one._get_growth_tracker()) for one in scalers)),
            **fields,
        )
        copies = ((_sampled("average", "", one.tensor()), one) for one in self._copies.values())
        self._taken.append((snapshot, [(sampled, one) for sampled, one in copies if sampled]))

    def _write(self) -> None:
        """Only later steps show which copies are moving, so every snapshot is written again."""
        snapshots = []
        for snapshot, copies in self._taken:
            averages = (replace(sampled, is_moving=one.is_moving) for sampled, one in copies)
            snapshots.append(replace(snapshot, tensors=(*snapshot.tensors, *averages)))
        self._recorder.store.put("snapshots", own_rank(), 0, snapshots)
