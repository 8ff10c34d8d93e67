"""Finding which module holds each tensor that a compiled graph is called with.

FSDP puts gathered weights into a module's attributes for one call only, so the tensor that a graph
takes is often not the parameter itself.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from ...core import torch_private
from ..model.models import live_modules
from .fx_graph import CompiledGraph

Input = int | tuple[int, str]  # A tensor's id, or a module's id and the name of its attribute.


class Holders:
    """A model with compiled blocks calls a graph once for each block. Searching every module in
    each of those calls would take quadratic time, so what a search finds is remembered."""

    def __init__(self) -> None:
        self._attributes: list[tuple[nn.Module, str]] | None = None
        # The attributes in which each tensor has been seen, by the tensor's id.
        self._seen_in = defaultdict[int, dict[tuple[int, str], nn.Module]](dict)
        self._held_positions: dict[CompiledGraph, list[int]] = {}

    def forget_modules(self) -> None:
        """A new graph may belong to a module that did not exist before."""
        self._attributes = None

    def identify(self, graph: CompiledGraph, args: tuple[Any, ...]) -> dict[int, list[Input]]:
        """What each tensor among `args` is, by its id."""
        tensors = {index: arg for index, arg in enumerate(args) if isinstance(arg, Tensor)}
        expected = self._held_positions.get(graph)
        if expected is None or not all(self._holders(args[index]) for index in expected):
            self._search()
            self._held_positions[graph] = [i for i, one in tensors.items() if self._holders(one)]
        return {id(t): ([id(t)] if t.is_leaf else []) + self._holders(t) for t in tensors.values()}

    def _holders(self, tensor: Tensor) -> list[Input]:
        return [
            attribute
            for attribute, module in self._seen_in.get(id(tensor), {}).items()
            if torch_private.held_tensor(module, attribute[1]) is tensor
        ]

    def _search(self) -> None:
        if self._attributes is None:
            modules = live_modules()
            self._attributes = [(m, n) for m in modules for n in torch_private.tensor_attributes(m)]
        for module, name in self._attributes:
            self._seen_in[id(torch_private.held_tensor(module, name))][id(module), name] = module
