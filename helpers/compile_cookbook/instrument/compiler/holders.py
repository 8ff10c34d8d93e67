"""This module finds which module holds each tensor that a compiled graph is called with.

FSDP puts gathered weights into a module's attributes for one call only, so the tensor that a graph
takes is often not the parameter itself.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from ...core import torch_private
from ..model.models import live_modules
from .fx_graph import CompiledGraph

# A graph's input is identified by a tensor's id, or by a module's id and an attribute name.
Input = int | tuple[int, str]


class Holders:
    """This class remembers which module attributes have held which tensors.

    A model with compiled blocks calls a graph once for each block. Searching every module in each
    of those calls would take quadratic time.
    """

    def __init__(self) -> None:
        self._attributes: list[tuple[nn.Module, str]] | None = None
        # This maps a tensor's id to the attributes in which the tensor has been seen.
        self._seen_in = defaultdict[int, dict[tuple[int, str], nn.Module]](dict)
        self._held_positions: dict[CompiledGraph, list[int]] = {}

    def forget_modules(self) -> None:
        """Drop the list of modules, since a new graph may belong to a module that is new too."""
        self._attributes = None

    def identify(self, graph: CompiledGraph, args: tuple[Any, ...]) -> dict[int, list[Input]]:
        """Map the id of each tensor in `args` to the `Input` values that identify it."""
        tensors = {index: arg for index, arg in enumerate(args) if isinstance(arg, Tensor)}
        expected = self._held_positions.get(graph)
        if expected is None or not all(self._holders(args[index]) for index in expected):
            self._search()
            self._held_positions[graph] = [i for i, one in tensors.items() if self._holders(one)]
        inputs: dict[int, list[Input]] = {}
        for tensor in tensors.values():
            holders = self._holders(tensor)
            inputs[id(tensor)] = [id(tensor), *holders] if tensor.is_leaf else holders
        return inputs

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
