"""Marking the module that a recipe's names count from. The mark survives a deep copy."""

from torch import nn

_MARK = "_compile_cookbook_plain_model"


def mark_plain(model: nn.Module) -> None:
    """Names count from this module, even once a LightningModule or the like holds it."""
    first: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    names = {name: first.setdefault(id(parameter), name) for name, parameter in named}
    vars(model)[_MARK] = {name: other for name, other in names.items() if name != other}


def is_plain(module: nn.Module) -> bool:
    return _MARK in vars(module)


def tied_names(module: nn.Module) -> dict[str, str]:
    """For each further name of a tied parameter, the one that `named_parameters` gives it."""
    return vars(module).get(_MARK, {})
