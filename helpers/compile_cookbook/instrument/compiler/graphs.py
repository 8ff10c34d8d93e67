"""Which compiled graphs a rank trained with, and which parameters went through them.

A graph counts once a backward pass reaches its output. A validation pass or a logged metric never
gets one, with or without `no_grad`.
"""

import re
import sys
import traceback
from collections import defaultdict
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
from ...core.system.paths import is_library, portable, users_line
from ...launch.in_rank.main import report_status
from ..model.models import Models
from . import dynamo
from .fx_graph import CompiledGraph
from .holders import Holders, Input

Graphs = defaultdict[CompiledGraph, set[Input]]


@dataclass
class Activity:
    """What compiled code did in one step."""

    trained: Graphs = field(default_factory=lambda: Graphs(set))
    awaiting: Graphs = field(default_factory=lambda: Graphs(set))  # A backward pass.
    frozen: Graphs = field(default_factory=lambda: Graphs(set))
    self_contained: Graphs = field(default_factory=lambda: Graphs(set))  # With their own backward.
    took_trainable: bool = False  # Some graph did, whether or not a backward pass followed.
    backward_calls: int = 0  # Outside any graph.
    drew_random: bool = False
    used_a_module: bool = False  # Even one whose parameters FSDP has left gathered.
    in_optimizer: list[CompiledGraph] = field(default_factory=list)
    parameters: set[str] = field(default_factory=set)  # That went through a graph in training.


class GraphWatcher:
    def __init__(self, on_compile: Callable[[CompiledGraph], None]) -> None:
        self.activity = Activity()
        self.updating = False  # An optimizer is applying gradients.
        self.seen: list[CompiledGraph] = []  # Every graph that was compiled, for whatever use.
        self.compiled_parameters: set[str] = set()
        self.uncompiled_steps: list[int] = []
        self.recompiles: list[Recompile] = []
        self.limits: list[GaveUp] = []  # Every recompile limit that was hit.
        self.gave_up: GaveUp | None = None  # The first that a training pass of the model hit.
        self.on_call: list[Callable[[], None]] = []
        self._limited: list[tuple[CodeType, bool, GaveUp]] = []  # Whether gradients were on.
        self._trained_code: set[CodeType] = set()
        self._ran: dict[CompiledGraph, None] = {}
        self._holders = Holders()
        self._recompiles_seen, self._started = 0, False

        def announce(graph: CompiledGraph) -> None:
            report_status(f"compiling graph {len(self.seen) + 1}")
            on_compile(graph)

        dynamo.keep_all_compilation_metrics()
        dynamo.intercept_compiles(announce, self._wrap)
        dynamo.on_recompile_limit(self._note_limit)

    def _note_limit(self, code: CodeType, limit: str, guard: str) -> None:
        defined = portable(f"{code.co_filename}:{code.co_firstlineno}")
        commented = re.search(r"# (\S+\.py:\d+) in ", guard)
        where = users_line(guard) or (commented and portable(commented[1])) or defined
        found = GaveUp(0, code.co_name, limit, _guard(guard).partition("  # ")[0].strip(), where)
        self._limited.append((code, torch.is_grad_enabled(), found))

    def begin_step(self) -> None:
        """A recipe has asked for a batch, so what ran before its first one was a warm-up."""
        if not self._started:
            self.activity, self._started = Activity(), True

    def _wrap(self, graph: CompiledGraph, compiled: Callable[..., Any]) -> Callable[..., Any]:
        self.seen.append(graph)
        self._holders.forget_modules()

        def run(*args: Any, **kwargs: Any) -> Any:
            self.activity.in_optimizer += [graph] * self.updating
            for listener in self.on_call:
                listener()
            if not torch.is_grad_enabled():
                if torch_private.in_compiled_autograd():  # Which runs no hook.
                    self.activity.trained |= {**self.activity.awaiting, graph: set()}
                return compiled(*args, **kwargs)
            inputs, state = self._holders.identify(graph, args), torch_random_state()
            outputs = compiled(*args, **kwargs)
            self.activity.drew_random |= state != torch_random_state()
            for output, positions in zip(outputs, graph.model_inputs, strict=False):
                tensors = [args[i] for i in positions if isinstance(args[i], Tensor)]
                used = {one for tensor in tensors for one in inputs[id(tensor)]}
                self._follow(graph, output, used, any(t.requires_grad for t in tensors))
            return outputs

        return run

    def _follow(
        self, graph: CompiledGraph, output: object, used: set[Input], trainable: bool
    ) -> None:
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
        """`names` has each parameter's plain name, by its id."""
        activity, self.activity = self.activity, Activity()
        # Frozen layers have no backward pass. They count, unless they led only into a validation.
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
        while self._limited:
            code, with_gradients, limit = self._limited.pop(0)
            self.limits.append(replace(limit, step=number))
            if (with_gradients and code in self._trained_code) or not self.compiled_parameters:
                self.gave_up = self.gave_up or self.limits[-1]
        self._ran |= {graph: None for graphs in counted for graph in graphs}
        if not used:
            self.uncompiled_steps.append(number)
        reasons = dynamo.recompile_reasons()
        if not warm_up:
            self.recompiles += [
                Recompile(number, function, _guard(reason))
                for function, reason in reasons[self._recompiles_seen :]
            ]
        self._recompiles_seen = len(reasons)
        return activity

    def graphs(self) -> int:
        return sum(max(1, len(graph.buckets)) for graph in self._ran)

    def splits(self, names: Mapping[int, str]) -> list[list[Bucket]]:
        """DDPOptimizer's buckets for each graph that it handled, in backward order."""
        return [
            [
                Bucket(index, size, [names.get(id(tensor), "?") for tensor in tensors])
                for index, (size, tensors) in enumerate(reversed(graph.buckets))
            ]
            for graph in self.seen
            if graph.buckets and graph in self._ran
        ]

    def breaks(self) -> list[GraphBreak]:
        """Without the breaks at the observer's own hooks, inside a compiled step or backward."""
        found = (
            GraphBreak(portable(_explanation(message)), _where(stack), given_up)
            for message, stack, given_up in dynamo.graph_breaks()
            if "OptimizerHooks" not in message
        )
        return list(dict.fromkeys(found))


def _is_frozen_layer(output: object) -> bool:
    """Whether this is an activation inside the forward pass of a model that is being trained."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    modules = (caller for caller in callers if isinstance(caller, nn.Module))
    batched = isinstance(output, Tensor) and output.is_floating_point() and output.dim() > 1
    return batched and any(p.requires_grad for module in modules for p in module.parameters())


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _guard(reason: str) -> str:
    guard = re.sub(r"^\d+/\d+: | \(HINT: .*", "", _first_line(reason))
    return portable(re.sub(" {3,}", "  ", guard))


def _explanation(message: str) -> str:
    match = re.search(r"Explanation: (.+)", message)
    text = match[1].strip() if match else _first_line(message)
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _where(stack: list[FrameSummary]) -> str:
    """The innermost line in a file of the user's, or else the innermost of all."""
    own = [frame for frame in stack if not is_library(frame.filename)]
    places = (f"{portable(frame.filename)}:{frame.lineno}" for frame in reversed(own or stack))
    return next(places, "an unknown place")
