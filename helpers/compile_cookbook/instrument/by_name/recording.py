"""This module records each step as random projections that do not depend on the sharding."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from itertools import product

import torch
from torch import Tensor

from ...core.by_name import KeptStep, NamedStep, Operations, Part
from ...core.placed_projection import placed_projection
from ...core.recording import TensorRecord
from ...core.topology import Layout
from ...launch.in_rank.worker import own_rank
from ..model.adapters import LocalParameter, has_values
from ..optimizers import SteppedGroup
from ..rank import Rank
from ..recorder import OpenStep
from .taking import OtherRun

Located = dict[str, tuple[Tensor, Layout]]
# These buffers of BatchNorm have no effect on a training step.
_STATISTICS = ("running_mean", "running_var")


def _parts(tensors: Located) -> dict[str, Part]:
    return {
        name: Part(
            layout.shape,
            (layout.shard, layout.flat),
            layout.stage,
            torch.finfo(values.dtype).eps if values.is_floating_point() else 0.0,
            placed_projection(values, layout).tobytes(),
        )
        for name, (values, layout) in tensors.items()
    }


def _weights(parameters: Mapping[str, LocalParameter]) -> Located:
    return {n: (one.weight, one.layout) for n, one in parameters.items() if has_values(one.weight)}


def _gpu(step: OpenStep) -> str | None:
    devices = (one.weight.device for one in step.updated.values() if one.weight.is_cuda)
    return next(map(torch.cuda.get_device_name, devices), None)


def _options(
    step: OpenStep, stepped: list[SteppedGroup]
) -> Iterator[tuple[tuple[str, str], float]]:
    for one in stepped:
        values = {key: one.group.get(key) for key in ("weight_decay", "eps", "momentum")}
        values |= dict(zip(("beta1", "beta2"), one.group.get("betas", ()), strict=False))
        names = filter(None, map(step.names.get, map(id, one.group["params"])))
        for name, (key, value) in product(names, (values | {"lr": one.rate}).items()):
            if isinstance(value, int | float | Tensor):
                yield (name, key), float(value)


class NamedRecorder:
    """With `frozen`, no update is applied, so that every step starts from the same weights."""

    def __init__(
        self,
        rank: Rank,
        *,
        frozen: bool,
        keeps_steps: int,
        source: OtherRun | None,
        first_pass: Callable[[], int | None],
    ) -> None:
        self._rank, self._recorder, self._source = rank, rank.recorder, source
        self._frozen, self._keeps_steps, self._first_pass = frozen, keeps_steps, first_pass
        self._passes, self._optimizers = rank.passes, rank.optimizers
        self._weights: dict[str, Part] = {}
        self._state: dict[str, Part] = {}
        self._gradients: dict[str, Part] = {}
        self._kept = KeptStep({}, {}, {})
        self._squares, self._took_gradients = 0.0, False
        self._recorder.keeps_tensors = False
        self._recorder.on_gradients.append(self._before_update)
        self._recorder.on_end.append(self._end_step)

    def _buffers(self) -> Located:
        return {
            name: (buffer, Layout(tuple(buffer.shape)))
            for name, buffer in self._recorder.models.buffers(saved_only=True).items()
            if buffer.is_floating_point() and has_values(buffer)
            if not any(word in name for word in _STATISTICS)
        }

    def _keep(self, step: OpenStep, tensors: Located) -> dict[str, TensorRecord]:
        """Store the tensors in full, if that was asked for and the disk has plenty of room."""
        if self._recorder.number > self._keeps_steps:
            return {}
        store, parameters = self._recorder.store, step.parameters.values()
        size = sum(math.prod(one.layout.shape) * one.weight.element_size() for one in parameters)
        needed = size * (2 if self._frozen else 1 + 2 * self._keeps_steps)
        if not store.agree_on("has room", 2 * needed < shutil.disk_usage(store.scratch).free):
            return {}
        return {n: TensorRecord(store.put_tensor(v), layout) for n, (v, layout) in tensors.items()}

    def _before_update(self, step: OpenStep, names: list[str]) -> None:
        """Optimizers that step inside a backward pass come here one after the other."""
        if not (names := [name for name in names if name not in self._gradients]) and self._state:
            return
        weights, number = _weights(step.parameters), self._recorder.number
        gradients = {
            name: (gradient, local.gradient_layout or local.layout)
            for name in names
            if (gradient := (local := step.updated[name]).gradient()) is not None
        }
        if not self._state:
            self._weights |= _parts({n: w for n, w in weights.items() if n not in self._weights})
            self._state = self._weights | _parts(self._buffers())
            self._kept = KeptStep(self._keep(step, weights), {}, {})
        self._gradients |= _parts(gradients)
        dense = (values.to_dense() for values, _ in gradients.values())
        self._squares += sum(float(values.abs().double().square().sum()) for values in dense)
        if self._frozen:
            for name, (values, _) in gradients.items():
                step.updated[name].after_gradient_write(values.zero_())
            return
        kept = {**self._kept.gradients, **self._keep(step, gradients)}
        self._kept = KeptStep(self._kept.before, kept, {})
        if self._source:
            self._took_gradients = self._source.give_gradients(number, step, gradients, weights)

    def _end_step(self, number: int, step: OpenStep, activity: object) -> None:
        passes, store, stepped = self._passes.all, self._recorder.store, self._optimizers.stepping
        record = NamedStep(
            self._recorder.losses[-1],
            self._state,
            self._gradients,
            {} if self._frozen else _parts(_weights(step.updated)),
            math.sqrt(self._squares),
            tuple(dict.fromkeys(type(one.optimizer).__name__ for one in stepped)),
            {} if self._frozen else dict(_options(step, stepped)),
            self._took_gradients,
            sum(one.batches for one in passes if one.number == self._first_pass()),
            self._rank.operations,
            str(torch.__version__),
            _gpu(step),
        )
        store.put("named", own_rank(), number, record)
        if self._kept.before:
            everything = (_weights(step.parameters) | self._buffers()).items()
            after = {n: TensorRecord(store.put_tensor(v), layout) for n, (v, layout) in everything}
            store.put(
                "kept", own_rank(), number, KeptStep(self._kept.before, self._kept.gradients, after)
            )
        took_weights = self._source and self._source.give_weights(number, step, self._buffers())
        if took_weights or not self._frozen:
            self._weights = {}
        self._state, self._gradients, self._squares = {}, {}, 0.0
        self._kept, self._rank.operations = KeptStep({}, {}, {}), Operations()
