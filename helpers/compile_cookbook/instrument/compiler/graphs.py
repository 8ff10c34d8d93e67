"""This module tracks the compiled graphs that a rank trains with, and the parameters they use.

A graph counts once a backward pass reaches its output. That never happens for a validation pass or
a logged metric, with or without `no_grad`.
"""

import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ...core import torch_private
from ...core.formats.results import Bucket, GaveUp, GraphBreak, Recompile
from ...core.seeding import torch_random_state
from ...launch.in_rank.main import report_status
from ..model.models import Models
from . import dynamo, events
from .fx_graph import CompiledGraph
from .holders import Holders, Input

Graphs = defaultdict[CompiledGraph, set[Input]]


@dataclass
class Activity:
    """This records what compiled code did in one step."""

    trained: Graphs = field(default_factory=lambda: Graphs(set))
    # These graphs have an output that a backward pass could reach.
    awaiting: Graphs = field(default_factory=lambda: Graphs(set))
    frozen: Graphs = field(default_factory=lambda: Graphs(set))
    # These graphs contain their own backward pass.
    self_contained: Graphs = field(default_factory=lambda: Graphs(set))
    # Some graph took a trainable tensor, whether or not a backward pass followed.
    took_trainable: bool = False
    backward_calls: int = 0  # This counts the calls of `backward` outside any graph.
    shares_gradients: bool = False  # The step uses gradients from before the previous step.
    drew_random: bool = False
    # A graph used a module's weights, even if they were FSDP's gathered copies.
    used_a_module: bool = False
    in_optimizer: list[CompiledGraph] = field(default_factory=list)
    calls: Counter[CompiledGraph] = field(default_factory=Counter)
    # These parameters went through a graph during training.
    parameters: set[str] = field(default_factory=set)


class GraphWatcher:
    def __init__(self, on_compile: Callable[[CompiledGraph], None]) -> None:
        self.activity = Activity()
        self.updating = False  # An optimizer is applying gradients.
        # This lists every graph that was compiled, whether or not it was used for training.
        self.seen: list[CompiledGraph] = []
        self.compiled_parameters: set[str] = set()
        self.uncompiled_steps: list[int] = []
        self.recompiles: list[Recompile] = []
        self.limits: list[GaveUp] = []  # This lists every recompile limit that was hit.
        # This is the first limit that was hit in a training pass of the model.
        self.gave_up: GaveUp | None = None
        self.on_call: list[Callable[[CompiledGraph], None]] = []
        self.on_return: list[Callable[[CompiledGraph, Any], None]] = []
        # These limits were hit in this step. The bool says whether gradients were enabled.
        self._new_limits: list[tuple[CodeType, bool, GaveUp]] = []
        self._trained_code: set[CodeType] = set()
        self._ran: dict[CompiledGraph, None] = {}
        self._calls_by_step: list[Counter[CompiledGraph]] = []
        self._holders = Holders()
        self._recompiles_seen, self._started = 0, False

        def announce(graph: CompiledGraph) -> None:
            report_status(f"compiling graph {len(self.seen) + 1}")
            on_compile(graph)

        dynamo.keep_all_compilation_metrics()
        dynamo.intercept_compiles(announce, self._wrap)
        dynamo.on_recompile_limit(self._note_limit)

    def _note_limit(self, code: CodeType, limit: str, guard: str) -> None:
        found = events.limit_hit(code, limit, guard)
        self._new_limits.append((code, torch.is_grad_enabled(), found))

    def begin_step(self) -> None:
        """Discard what ran before a recipe asked for its first batch, which was a warm-up."""
        if not self._started:
            self.activity, self._started = Activity(), True

    def _wrap(self, graph: CompiledGraph, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs the compiled graph and notes how it was used."""
        self.seen.append(graph)
        self._holders.forget_modules()

        def call(*args: Any, **kwargs: Any) -> Any:
            outputs = compiled(*args, **kwargs)
            for listener in self.on_return:
                listener(graph, outputs)
            return outputs

        def run(*args: Any, **kwargs: Any) -> Any:
            self.activity.calls[graph] += 1
            if self.updating:
                self.activity.in_optimizer.append(graph)
            for listener in self.on_call:
                listener(graph)
            if not torch.is_grad_enabled():
                # Compiled autograd skips the hook from `on_backward`, so every graph that awaits a
                # backward pass is counted here.
                if torch_private.in_compiled_autograd():
                    self.activity.trained |= {**self.activity.awaiting, graph: set()}
                return call(*args, **kwargs)
            inputs, state = self._holders.identify(graph, args), torch_random_state()
            outputs = call(*args, **kwargs)
            self.activity.drew_random |= state != torch_random_state()
            for output, positions in zip(outputs, graph.model_inputs, strict=False):
                tensors = [args[i] for i in positions if isinstance(args[i], Tensor)]
                used = {one for tensor in tensors for one in inputs[id(tensor)]}
                self._track_output(graph, output, used, any(t.requires_grad for t in tensors))
            return outputs

        return run

    def _track_output(
        self, graph: CompiledGraph, output: object, used: set[Input], trainable: bool
    ) -> None:
        """Arrange for `graph` to count as trained if a gradient reaches `output`."""
        activity = self.activity
        activity.took_trainable |= trainable
        if graph.has_backward:
            activity.self_contained[graph] |= used
        if dynamo.on_backward(output, lambda: self.activity.trained[graph].update(used)):
            activity.awaiting[graph] |= used
        elif used and not trainable and _is_frozen_layer(output):
            activity.frozen[graph] |= used

    def end_step(
        self, number: int, models: Models, names: Mapping[int, str], *, warm_up: bool
    ) -> Activity:
        """Return the step's activity, and start anew. `names` maps parameter ids to plain names."""
        activity, self.activity = self.activity, Activity()
        # Frozen layers have no backward pass. They count as compiled, unless the trainable graphs
        # in this step ran without a backward pass too, as they do in validation.
        frozen = activity.frozen if activity.trained or not activity.took_trainable else {}
        counted = [
            activity.trained,
            frozen,
            {} if activity.backward_calls else activity.self_contained,
        ]
        inputs = {one for graphs in counted for used in graphs.values() for one in used}
        for module in models.modules(nn.Module):
            own = module.named_parameters(recurse=False)
            inputs |= {id(parameter) for name, parameter in own if (id(module), name) in inputs}
        used = {name for key, name in names.items() if key in inputs}
        self.compiled_parameters |= used
        activity.parameters = used
        activity.used_a_module = bool(used) or any(isinstance(one, tuple) for one in inputs)
        self._trained_code |= {g.code for graphs in counted for g, held in graphs.items() if held}
        while self._new_limits:
            code, with_gradients, limit = self._new_limits.pop(0)
            self.limits.append(replace(limit, step=number))
            if (with_gradients and code in self._trained_code) or not self.compiled_parameters:
                self.gave_up = self.gave_up or self.limits[-1]
        self._ran |= {graph: None for graphs in counted for graph in graphs}
        # A second optimizer that steps on the same gradients has no passes of its own.
        if not (used or activity.shares_gradients):
            self.uncompiled_steps.append(number)
        self._calls_by_step.append(activity.calls)
        so_far = dynamo.recompilations()
        if not warm_up:
            new = so_far[self._recompiles_seen :]
            self.recompiles += [events.recompile(number, one) for one in new]
        self._recompiles_seen = len(so_far)
        return activity

    def graphs(self) -> int:
        """Return how many graphs were used in training. Each of DDPOptimizer's pieces counts."""
        return sum(max(1, len(graph.buckets)) for graph in self._ran)

    def digests(self) -> list[str]:
        return sorted({graph.digest for graph in self._ran})

    def splits(self, names: Mapping[int, str]) -> list[list[Bucket]]:
        """Return DDPOptimizer's buckets for each graph that it handled, in backward order."""
        return [
            [
                Bucket(index, size, [names.get(id(tensor), "?") for tensor in tensors])
                for index, (size, tensors) in enumerate(reversed(graph.buckets))
            ]
            for graph in self.seen
            if graph.buckets and graph in self._ran
        ]

    def breaks(self) -> dict[GraphBreak, list[FrameSummary]]:
        """Return the graph breaks and their stacks, except those that our `OptimizerHooks` cause.

        Those hooks cause a break when the optimizer step or the backward call is compiled.
        """
        return {
            events.graph_break(message, stack, given_up, self.seen, self._calls_by_step): stack
            for message, stack, given_up in dynamo.graph_breaks()
            if "OptimizerHooks" not in message
        }


def _is_frozen_layer(output: object) -> bool:
    """Return whether `output` is an activation in the forward pass of a model that is training."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    modules = (caller for caller in callers if isinstance(caller, nn.Module))
    batched = isinstance(output, Tensor) and output.is_floating_point() and output.dim() > 1
    return batched and any(p.requires_grad for module in modules for p in module.parameters())
