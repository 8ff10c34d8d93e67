"""Which compiled graphs really ran in training steps, and with which parameters."""

import re
from collections.abc import Callable
from traceback import FrameSummary
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..launch.paths import portable
from ..launch.rank import report_status
from ..result import Bucket, GraphBreak, Recompile
from ..torch_private import CompiledGraph
from .structure import parameter_slots


class GraphWatcher:
    def __init__(self) -> None:
        self.training = False
        self.recompiles: list[Recompile] = []
        self.uncompiled_steps: list[int] = []
        self.compiled_parameters: set[str] = set()
        self._slots: list[tuple[str, nn.Module, str]] = []
        self._ran: dict[int, CompiledGraph] = {}
        self._inputs: set[int] = set()  # The parameters that graphs took in this step.
        self._model_ran = False
        self._compiles = 0
        self._recompiles_seen = 0
        torch_private.intercept_compiles(self._announce, self._wrap)

    def watch(self, model: nn.Module) -> None:
        self._slots += parameter_slots(model)

    def begin_step(self) -> None:
        self.training = True

    def _announce(self, backend: str) -> None:
        self._compiles += 1
        report_status(f"compiling graph {self._compiles}")

    def _wrap(self, graph: CompiledGraph, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            # Under no_grad it is validation or a compiled optimizer, unless this is the backward.
            if self.training and (torch.is_grad_enabled() or torch_private.in_backward()):
                self._ran[id(graph)] = graph
                if torch.is_grad_enabled():
                    self._note_inputs(args)
            return compiled(*args, **kwargs)

        return run

    def _note_inputs(self, args: tuple[Any, ...]) -> None:
        """Match now, because sharding puts gathered weights in their slots for this call only."""
        given = {id(arg) for arg in args if isinstance(arg, Tensor)}
        self._inputs |= {id(arg) for arg in args if isinstance(arg, nn.Parameter)}
        for name, owner, attribute in self._slots:
            if id(torch_private.held_tensor(owner, attribute)) in given:
                self.compiled_parameters.add(name)
                self._model_ran = True

    def end_step(self, step: int, parameters: dict[str, Tensor], *, warm_up: bool) -> None:
        # This also covers a model that `watch` never saw, such as a copy.
        used = {name for name, tensor in parameters.items() if id(tensor) in self._inputs}
        self.compiled_parameters |= used
        if not (used or self._model_ran):
            self.uncompiled_steps.append(step)
        self._inputs, self._model_ran = set(), False
        self._note_recompiles(step, warm_up=warm_up)

    def _note_recompiles(self, step: int, *, warm_up: bool) -> None:
        reasons = torch_private.recompile_reasons()
        if not warm_up:
            self.recompiles += [
                Recompile(step, function, portable(re.sub(r"^\d+/\d+: ", "", _first_line(reason))))
                for function, reason in reasons[self._recompiles_seen :]
            ]
        self._recompiles_seen = len(reasons)

    def graphs(self) -> int:
        return sum(graph.pieces for graph in self._ran.values())

    def splits(self, names: dict[int, str]) -> list[list[Bucket]]:
        """DDPOptimizer's buckets for each graph that it handled, in backward order."""
        return [
            [
                Bucket(index, size, [names.get(id(tensor), "?") for tensor in tensors])
                for index, (size, tensors) in enumerate(reversed(graph.buckets))
            ]
            for graph in self._ran.values()
            if graph.buckets
        ]

    def _blamed(self, stack: list[FrameSummary]) -> FrameSummary | None:
        return stack[-1] if stack else None

    def breaks(self) -> list[GraphBreak]:
        found = (
            GraphBreak(portable(_explanation(message)), _where(self._blamed(stack)), given_up)
            for message, stack, given_up in torch_private.graph_breaks()
        )
        return list(dict.fromkeys(found))


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _explanation(message: str) -> str:
    match = re.search(r"Explanation: (.+)", message)
    text = match[1].strip() if match else _first_line(message)
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _where(place: FrameSummary | None) -> str:
    return f"{portable(place.filename)}:{place.lineno}" if place else "an unknown place"
