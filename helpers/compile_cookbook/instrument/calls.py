"""This module records what each call of compiled code returned, and which tensors it changed.

That covers the compiled code that leaves no trace in a gradient, such as a validation pass, a
metric or the update of an EMA. Both runs record their calls, and judge/calls.py compares them.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..core import torch_private
from ..core.errors import observing
from ..core.observations import Call, Summary
from ..core.seeding import numpy_random_state, torch_random_state
from ..core.system.paths import current_line
from . import reachable, summary
from .compiler.entry import around_compiled_calls
from .compiler.fx_graph import CompiledGraph
from .model import structure

if TYPE_CHECKING:
    from .recorder import Recorder

# Between two steps, this many calls are recorded of each kind. Calls are of one kind if nothing in
# their arguments would make Dynamo compile another graph.
_CALLS_OF_A_KIND = 8
_MOST_INPUTS = 16


def _name(owner: Any) -> str:
    if isinstance(owner, nn.Module):
        while inner := structure.wrapped_under(owner):
            owner = getattr(owner, inner)
        return type(owner).__name__
    return getattr(owner, "__name__", type(owner).__name__)


def _summaries(
    tensors: Mapping[str, Tensor], summarise: Callable[[Tensor], Summary]
) -> dict[str, Summary]:
    values = ((name, summary.readable(tensor)) for name, tensor in tensors.items())
    return {name: summarise(found) for name, found in values if found is not None}


def _state(owner: Any, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors that the call could change."""
    if not isinstance(owner, nn.Module):
        return reachable.tensors_in({**arguments, "": owner}, into_code=True)
    found = reachable.tensors_in(arguments)
    if not torch.is_grad_enabled():  # The step itself records the buffers of a training pass.
        found |= {f"self.{n}": b for n, b in structure.buffers(owner, saved_only=True).items()}
    return found


class CallRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._process = recorder, os.getpid()
        self._calls: dict[str, Call] = {}
        self._counts = Counter[object]()
        self._ran_discrete_graph = False
        self._smooth: list[weakref.ref[Tensor]] = []
        recorder.graphs.on_return.append(self._note_graph)
        around_compiled_calls(self._record)

    def take(self) -> dict[str, Call]:
        """Return the calls since this was last called, in their order."""
        calls, self._calls, self._counts = self._calls, {}, Counter()
        return calls

    def _note_graph(self, graph: CompiledGraph, outputs: Any) -> None:
        if not self._ran_discrete_graph and graph.is_discrete:
            pairs = zip(outputs, graph.smooth_outputs, strict=False)
            self._smooth = [
                weakref.ref(t) for t, smooth in pairs if smooth and isinstance(t, Tensor)
            ]
        self._ran_discrete_graph |= graph.is_discrete

    def _is_updated_by_a_step(self, tensor: Tensor) -> bool:
        """The record of the step shows what happened to these, and allows for other rounding."""
        if self._recorder.has_reference:
            return isinstance(tensor, nn.Parameter) and tensor.requires_grad
        return self._recorder.models.is_optimized(tensor)

    def _record(self, call: Callable[..., Any], target: Any, args: Any, kwargs: Any) -> Any:
        recorder = self._recorder
        is_watched = recorder.keeps_tensors and os.getpid() == self._process
        # A call in a backward pass shows in the gradients.
        if not is_watched or torch_private.in_backward() or torch_private.is_being_traced():
            return call(*args, **kwargs)
        with observing():
            owner = reachable.owner_of(target)
            in_training_mode = not isinstance(owner, nn.Module) or owner.training
            mode = "" if in_training_mode else " in eval mode"
            site = f"{_name(owner)}{mode} (called at {current_line()})"
            arguments = {f"argument {n}": value for n, value in enumerate(args, start=1)} | kwargs
            tensors = dict(itertools.islice(reachable.tensors_in(arguments).items(), _MOST_INPUTS))
            constants = [v for v in arguments.values() if type(v) in (bool, int, float, str)]
            shapes = [(one.shape, one.dtype) for one in tensors.values() if not one.is_nested]
            kind = site, id(owner), torch.is_grad_enabled(), *constants, *shapes
            self._counts.update([site, kind])
        if self._counts[kind] > _CALLS_OF_A_KIND:
            return call(*args, **kwargs)
        key, step = f"{site}, call {self._counts[site]}", recorder.number
        with observing():
            inputs = _summaries(tensors, summary.sample)
            before = _summaries(_state(owner, arguments), summary.sample)
            torch_state, numpy_state = torch_random_state(), numpy_random_state()
        self._ran_discrete_graph, self._smooth = False, []
        in_optimizer = recorder.graphs.updating
        result = call(*args, **kwargs)
        with observing():
            returned = reachable.tensors_in({} if in_optimizer else {"the output": result})
            state = _state(owner, arguments)
            if in_optimizer or recorder.number != step or recorder.has_reference:
                state = {n: t for n, t in state.items() if not self._is_updated_by_a_step(t)}
            smooth = {id(reference()) for reference in self._smooth}
            after = _summaries(state, summary.sample)
            self._calls[key] = Call(
                site,
                tuple(inputs.values()),
                _summaries(returned, summary.whole),
                changes={
                    name: (old, new)
                    for name, new in after.items()
                    if (old := before.get(name, new)) != new and old.shape == new.shape
                },
                is_training=in_optimizer
                or (in_training_mode and any(t.requires_grad for t in returned.values())),
                drew_torch_random=torch_state != torch_random_state(),
                drew_numpy_random=numpy_state != numpy_random_state(),
                is_discrete=self._ran_discrete_graph,
                smooth_outputs=frozenset(n for n, one in returned.items() if id(one) in smooth),
                watched=frozenset(after.keys() & before.keys()),
                in_optimizer=in_optimizer,
            )
        return result
