"""Which compiled graphs a script trained with.

Nothing tells where a script's training starts. So a graph counts when a backward pass reaches its
output, which a validation pass never does, with or without `no_grad`.
"""

import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from traceback import FrameSummary
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..observe.graphs import GraphWatcher
from ..observe.store import Run
from ..result import GraphBreak
from ..seeding import torch_random_state
from ..torch_private import CompiledGraph
from .models import Models, live_modules
from .record import note_backend

Slot = tuple[int, str]  # A module's id and an attribute's name.


@dataclass
class Activity:
    """What compiled code did in one step."""

    tensors: set[int] = field(default_factory=set)
    slots: set[Slot] = field(default_factory=set)
    drew_random: bool = False
    in_optimizer: bool = False


class TrainingGraphs(GraphWatcher):
    def __init__(self, models: Models, run: Run) -> None:
        super().__init__()
        self.activity = Activity()
        self.updating = False  # An optimizer is applying gradients.
        self.seen: list[CompiledGraph] = []  # Every graph that was compiled, for whatever use.
        self._models, self._run = models, run
        self._owners: list[tuple[nn.Module, str]] | None = None
        self._trained: set[int] = set()

    def _announce(self, backend: str) -> None:
        super()._announce(backend)
        note_backend(self._run, backend)

    def _wrap(self, graph: CompiledGraph, compiled: Callable[..., Any]) -> Callable[..., Any]:
        self.seen.append(graph)
        self._owners = None

        def run(*args: Any, **kwargs: Any) -> Any:
            self.activity.in_optimizer |= self.updating
            if not torch.is_grad_enabled():
                if torch_private.in_backward():
                    self._ran[id(graph)] = graph
                return compiled(*args, **kwargs)
            tensors, slots = self._inputs_of(args)
            state = torch_random_state()
            outputs = compiled(*args, **kwargs)
            self.activity.drew_random |= not all(map(torch.equal, state, torch_random_state()))

            def count(*_: object) -> None:
                self._ran[id(graph)] = graph
                self.activity.tensors |= tensors
                self.activity.slots |= slots

            # Frozen layers have no backward pass, and compiled autograd would trace the hook.
            if not (nodes := torch_private.backward_nodes(outputs)):
                count()
            for node in nodes:
                node.register_prehook(count)
            return outputs

        return run

    def _inputs_of(self, args: tuple[Any, ...]) -> tuple[set[int], set[Slot]]:
        """Match now, because sharding puts gathered weights in their slots for this call only."""
        if self._owners is None:
            self._owners = [
                (module, name)
                for module in live_modules()
                for name in torch_private.parameter_names(module)
            ]
        given = {id(arg) for arg in args if isinstance(arg, Tensor)}
        slots = {
            (id(owner), name)
            for owner, name in self._owners
            if id(torch_private.held_tensor(owner, name)) in given
        }
        return {id(arg) for arg in args if isinstance(arg, Tensor) and arg.is_leaf}, slots

    def finish_step(self, number: int, *, warm_up: bool) -> Activity:
        activity, self.activity = self.activity, Activity()
        used = activity.tensors & self._models.names.keys()
        for module in self._models.modules(nn.Module):
            own = module.named_parameters(recurse=False)
            used |= {id(p) for name, p in own if (id(module), name) in activity.slots}
        self._trained |= used
        if not used:
            self.uncompiled_steps.append(number)
        self._note_recompiles(number, warm_up=warm_up)
        return activity

    def share(self, sizes: dict[int, tuple[int, int]], stepped: Iterable[int]) -> float:
        """Of the parameters that take part in training, which an averaged copy's do not."""
        used, every = (
            sum(sizes[key][1] for key in keys & sizes.keys())
            for keys in (self._trained, self._trained.union(stepped))
        )
        return used / max(1, every)

    def _blamed(self, stack: list[FrameSummary]) -> FrameSummary | None:
        """The innermost line that is the user's own."""
        library = ("-packages/", sysconfig.get_path("stdlib"), "compile_cookbook/")
        own = [frame for frame in stack if not any(part in frame.filename for part in library)]
        return super()._blamed(own or stack)

    def breaks(self) -> list[GraphBreak]:
        """Less those at the observer's own hooks, in a step or a backward that is compiled."""
        return [found for found in super().breaks() if "StepWatcher" not in found.reason]
