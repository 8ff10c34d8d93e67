"""This module finds weights that were tied when the model was built, and no longer are."""

import sys
import traceback
import weakref
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...core.system.paths import current_line, is_torchs
from ...core.training import Untied
from ..recorder import OpenStep


@dataclass(frozen=True)
class _Slot:
    module: weakref.ref[nn.Module]
    name: str

    def parameter(self) -> nn.Parameter | None:
        module = self.module()
        return None if module is None else vars(module)["_parameters"].get(self.name)

    def is_at(self, module: nn.Module, name: str) -> bool:
        return self.module() is module and self.name == name


def _is_assigned_by_torch() -> bool:
    """Return whether the code that is setting a parameter is torch's own, such as a wrapper's."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(2)))
    callers = (code for code in codes if code.co_name not in ("register_parameter", "__setattr__"))
    return is_torchs(next(callers).co_filename)


class Ties:
    """`to_empty`, `load_state_dict(assign=True)` and some wrappers give each module a new
    parameter, which breaks a tie. A script that assigns a new one itself has meant to."""

    def __init__(self) -> None:
        self._first_slots: dict[int, _Slot] = {}  # The keys are the ids of parameters.
        self._ties: list[tuple[_Slot, _Slot, str]] = []
        register_module_parameter_registration_hook(self._register)

    def _register(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        slot, first = _Slot(weakref.ref(module), name), self._first_slots.get(id(parameter))
        if self._ties and not _is_assigned_by_torch():
            self._ties = [t for t in self._ties if not any(s.is_at(module, name) for s in t[:2])]
        if first is None or first.parameter() is not parameter:
            self._first_slots[id(parameter)] = slot
        elif not (first.is_at(module, name) or _is_assigned_by_torch()):
            self._ties.append((first, slot, current_line()))

    def broken(self, step: OpenStep) -> tuple[Untied, ...]:
        found = []
        for first, second, where in self._ties:
            one, other = (step.names.get(id(slot.parameter())) for slot in (first, second))
            if one in step.updated and other in step.updated and one != other:
                weights = step.updated[one].weight, step.updated[other].weight
                if not torch.equal(*weights):  # The script may keep them equal by hand.
                    found.append(Untied((one, other), where))
        return tuple(found)
