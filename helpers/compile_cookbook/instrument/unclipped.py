"""This module records the gradients as `backward` leaves them.

By the time of the optimizer step, clipping may have hidden a wrong factor, and a hand-written
update may have cleared its gradients.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor

from ..core import patches, torch_private
from ..core.formats.results import TOTAL_NORM, UNCLIPPED
from ..core.projection import projection
from ..core.recording import Projected, TensorRecord
from ..core.topology import Layout
from . import room, summary
from .inspection.digest import weights_digest
from .model import structure
from .model.models import live, outermost_modules
from .recorder import OpenStep, Recorder


@dataclass(frozen=True)
class _Snapshot:
    numbers: Tensor  # The gradient itself if it is small, and otherwise its random projection.
    shape: tuple[int, ...]
    dtype: torch.dtype
    saw_collectives: bool  # The backward pass that computed it started a collective.


def _values(parameter: Tensor) -> Tensor | None:
    gradient = parameter.grad
    if getattr(gradient, "placements", None) != getattr(parameter, "placements", None):
        return None  # It is a partial sum, which the other run may have reduced already.
    return None if gradient is None or gradient.is_complex() else summary.readable(gradient)


def _reduced(values: Tensor) -> Tensor:
    return projection(values) if values.numel() > room.ALWAYS_WHOLE else values.clone()


def _all_parameters() -> dict[int, tuple[str, Tensor]]:
    """Name every parameter in this process, in case no optimizer's model holds it."""
    found: dict[int, tuple[str, Tensor]] = {}
    for root in outermost_modules():
        kind = type(structure.plain_modules(root)[0][1]).__name__
        for name, parameter in structure.parameters(root).items():
            found.setdefault(id(parameter), (f"{name} of {kind}", parameter))
    for parameter in live(nn.Parameter):
        if type(parameter) is nn.Parameter:
            found.setdefault(id(parameter), ("a parameter in no module", parameter))
    uses = Counter(name for name, _ in found.values())
    # The order of the search differs between runs, but the initial weights do not.
    return {
        key: (f"{name} ({(weights_digest(one) or '')[:6]})" if uses[name] > 1 else name, one)
        for key, (name, one) in found.items()
    }


def record_total_norm(recorder: Recorder) -> None:
    """For a recipe, record the norm by which torch clips, which one process can compute too."""
    norms: list[Tensor] = []

    def keep(norm: Tensor) -> Tensor:
        # A partial norm could only be completed by a collective.
        is_partial = isinstance(norm, DTensor) and not all(
            p.is_replicate() for p in norm.placements
        )
        if not (torch.compiler.is_compiling() or is_partial):
            norms.append(norm.detach())
        return norm

    def clip(
        original: Callable[..., None],
        parameters: Any,
        max_norm: float,
        total_norm: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(parameters, max_norm, keep(total_norm), *args, **kwargs)

    def begin_step(step: OpenStep) -> None:
        if len(norms) == 1 and (norm := summary.readable(norms[0])) is not None:
            values = recorder.store.put_tensor(norm.reshape(1))
            step.unclipped[TOTAL_NORM] = TensorRecord(values, Layout((1,)))
        norms.clear()

    layer = patches.Layer.OBSERVER
    patches.around(nn.utils.clip_grad, "_clip_grads_with_norm_", layer)(clip)
    patches.around(nn.utils, "clip_grads_with_norm_", layer)(clip)
    patches.around(FSDP, "clip_grad_norm_", layer)(lambda f, *args, **kw: keep(f(*args, **kw)))
    recorder.on_begin.append(begin_step)


class UnclippedGradients:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._parameters: dict[int, tuple[str, weakref.ref[Tensor]]] = {}
        self._snapshots: dict[int, _Snapshot] = {}
        self._collectives = self._searches = 0
        recorder.on_begin.append(self._begin_step)

    def before_backward(self) -> None:
        self._collectives = torch_private.collectives_so_far()

    @torch.no_grad()
    def after_backward(self) -> None:
        """Keep each gradient until the step, in place of that from an earlier backward pass."""
        if not self._recorder.keeps_tensors or torch_private.is_being_traced():
            return
        self._take_snapshots()
        # The search is slow. It is repeated only if the first pass was that of some other model.
        if not (self._snapshots or self._recorder.losses) and self._searches < 2:
            self._searches += 1
            found = _all_parameters().items()
            self._parameters = {key: (name, weakref.ref(one)) for key, (name, one) in found}
            self._take_snapshots()

    def _take_snapshots(self) -> None:
        saw_collectives = torch_private.collectives_so_far() != self._collectives
        for key, (_, reference) in self._parameters.items():
            parameter = reference()
            if parameter is None or not (parameter.is_leaf and parameter.requires_grad):
                continue
            if (values := _values(parameter)) is not None:
                shape = tuple(values.shape)
                snapshot = _Snapshot(_reduced(values), shape, values.dtype, saw_collectives)
                self._snapshots[key] = snapshot

    def _begin_step(self, step: OpenStep) -> None:
        """Add the snapshots that the step's own record of the gradients would not show."""
        snapshots, self._snapshots = self._snapshots, {}
        uses = Counter(name for name, _ in self._parameters.values())
        for key, snapshot in snapshots.items():
            name = self._parameters[key][0]
            local = step.parameters.get(step.names.get(key, ""))
            # Only torch's own wrappers are sure to finish reducing before `backward` returns.
            # ZeRO leaves whichever gradients came last, and compile changes that order.
            wrapper = local.layout.wrapper if local else None
            is_reduced = wrapper in ("DDP", "FSDP", "DTensor") or not snapshot.saw_collectives
            may_be_in_flight = wrapper == "DeepSpeed" or not is_reduced
            if may_be_in_flight or (local is None and uses[name] > 1):
                continue
            if local and (now := _values(local.parameter)) is not None:
                is_unchanged = now.dtype == snapshot.dtype and torch.equal(
                    _reduced(now), snapshot.numbers
                )
                if is_unchanged:
                    continue
            step.unclipped[step.names.get(key, name) + UNCLIPPED] = self._record(snapshot)
        for name, local in step.parameters.items():
            known = self._parameters.get(id(local.parameter))
            if not known or known[1]() is not local.parameter:
                self._parameters[id(local.parameter)] = name, weakref.ref(local.parameter)

    def _record(self, snapshot: _Snapshot) -> TensorRecord:
        """A shard is recorded as a tensor of its own, since shards may differ in their form."""
        layout, numbers = Layout(snapshot.shape), snapshot.numbers
        values = self._recorder.store.put_tensor(numbers)
        if layout.local_numel > room.ALWAYS_WHOLE:
            rms = float(numbers.norm()) / layout.local_numel**0.5
            return TensorRecord(Projected(values, snapshot.dtype, rms), layout)
        return TensorRecord(values, layout)
