"""This module looks through wrappers, to describe their nesting and find names without prefixes."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ...core.plain import is_plain, tied_names
from ...core.torch_private import (
    WRAPPED_UNDER,
    compiled_methods,
    is_compiled_in_place,
    is_persistent,
)


def wrapped_under(module: nn.Module) -> str | None:
    """Return the attribute in which a known wrapper keeps its module, or None for other classes.

    The class decides this, so a user's module with a child called `module` is not a wrapper.
    """
    names = (base.__name__ for base in type(module).__mro__)
    return next((WRAPPED_UNDER[name] for name in names if name in WRAPPED_UNDER), None)


def _unwrapped(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if inner := wrapped_under(module):
        yield from _unwrapped(getattr(module, inner), prefix)
        return
    yield prefix, module
    for name, child in module.named_children():
        yield from _unwrapped(child, f"{prefix}{name}.")


def plain_modules(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return each module that is not a wrapper, with the prefix of its names in the plain model."""
    found = list(_unwrapped(module))
    root = next((prefix for prefix, inside in found if is_plain(inside)), "")
    return [(prefix.removeprefix(root), inside) for prefix, inside in found]


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters by their names in the plain model.

    A tied parameter appears once, as in `named_parameters`. It has the same name on every pipeline
    stage, even on a stage that holds it only under its other name.
    """
    found: dict[int, tuple[str, Tensor]] = {}
    tied: dict[str, str] = {}
    for prefix, module in plain_modules(model):
        tied |= tied_names(module)
        for name, parameter in module.named_parameters(recurse=False):
            found.setdefault(id(parameter), (prefix + name, parameter))
    named = dict(found.values())
    for name, first in tied.items():
        if name in named and first not in named:
            named[first] = named.pop(name)
    return named


def buffers(model: nn.Module, *, saved_only: bool = False) -> dict[str, Tensor]:
    return {
        prefix + name: buffer
        for prefix, module in plain_modules(model)
        for name, buffer in module.named_buffers(recurse=False)
        if not saved_only or is_persistent(module, name)
    }


def _is_marked(module: nn.Module) -> bool:
    """Return whether the module is a wrapper, is sharded by FSDP2 or is compiled in place."""
    # fully_shard adds no wrapper. It changes the module's class, to FSDPBlock for example.
    changed = isinstance(module, FSDPModule) or is_compiled_in_place(module)
    return changed or bool(wrapped_under(module))


def _marked_inside(module: nn.Module) -> Iterator[str]:
    for child in module.children():
        if _is_marked(child):
            yield nesting(child)
        else:
            yield from _marked_inside(child)


def nesting(module: nn.Module) -> str:
    """Describe the wrappers, as in `DistributedDataParallel(Transformer[4 × Block.compile()])`."""
    text = type(module).__name__
    if inner := wrapped_under(module):
        text += f"({nesting(getattr(module, inner))})"
    elif inside := Counter(_marked_inside(module)):
        text += f"[{', '.join(f'{count} × {child}' for child, count in inside.items())}]"
    if not inner and (methods := compiled_methods(module)):
        text += f" with compiled {'training_step' if 'training_step' in methods else methods[0]}"
    return text + (".compile()" if is_compiled_in_place(module) else "")
