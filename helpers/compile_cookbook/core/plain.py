"""Marking the plain model, which is the model without any wrapper.

Parameter names in a recipe's records are relative to this module. The mark survives a deep copy.
"""

from torch import nn

_MARK = "_compile_cookbook_plain_model"


def mark_plain(model: nn.Module) -> None:
    """Make names relative to `model`, even after a LightningModule or a wrapper holds it."""
    first: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    names = {name: first.setdefault(id(parameter), name) for name, parameter in named}
    vars(model)[_MARK] = {name: other for name, other in names.items() if name != other}


def is_plain(module: nn.Module) -> bool:
    return _MARK in vars(module)


def tied_names(module: nn.Module) -> dict[str, str]:
    """Map each extra name of a tied parameter to the name that `named_parameters` reports."""
    return vars(module).get(_MARK, {})
