"""This module detects a script's framework or wrapper, and the blocks that its models repeat."""

import itertools
import sys
from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ...core.stacks import Stack
from . import structure
from .models import live

_BY_CLASS = {
    "LightningModule": Stack.LIGHTNING,
    "_FabricModule": Stack.FABRIC,
    "DeepSpeedEngine": Stack.DEEPSPEED,
}


def class_names(module: nn.Module) -> set[str]:
    return {base.__name__ for base in type(module).__mro__}


def _is_in_use(module: str, name: str) -> bool:
    return hasattr(sys.modules.get(module), name) and bool(live(getattr(sys.modules[module], name)))


def find_stack(roots: list[nn.Module]) -> Stack:
    """Return the outermost framework in use, or the kind of parallelism if there is none."""
    modules = [module for root in roots for module in root.modules()]
    names = {name for module in modules for name in class_names(module)}
    if _is_in_use("transformers.trainer", "Trainer"):
        return Stack.TRAINER
    if _is_in_use("accelerate.accelerator", "Accelerator"):
        return Stack.ACCELERATE
    if found := next((stack for name, stack in _BY_CLASS.items() if name in names), None):
        return found
    if _is_in_use("torch.distributed.pipelining", "PipelineStage"):
        return Stack.PIPELINE
    if any(isinstance(module, FSDPModule) for module in modules):
        # Tensor parallelism leaves hooks of its own on the layers that it divides.
        hooks = (hook for module in modules for hook in module._forward_pre_hooks.values())
        divided = any("distributed.tensor" in getattr(hook, "__module__", "") for hook in hooks)
        return Stack.FSDP2_TP if divided else Stack.FSDP2
    if "FullyShardedDataParallel" in names:
        return Stack.FSDP1
    if any(isinstance(p, DTensor) for root in roots for p in root.parameters()):
        return Stack.TP
    return Stack.DDP if "DistributedDataParallel" in names else Stack.NONE


def child_path(parent: nn.Module, name: str) -> str:
    """Return the source text to append to an expression for `parent` to get its child."""
    if name == "_orig_mod":
        return ""
    if name.isidentifier():
        return f".{name}"
    listed = isinstance(parent, nn.ModuleList | nn.Sequential) and name.isdecimal()
    return f"[{name}]" if listed else f".get_submodule({name!r})"


def _block_class(module: nn.Module) -> str:
    """Return the module's class name under any wrapper, or an empty string if it is no block.

    A built-in leaf layer, a container and a module without parameters cannot be blocks.
    """
    while inner := structure.wrapped_under(module):
        module = getattr(module, inner)
    own = type(module).__bases__[-1] if isinstance(module, FSDPModule) else type(module)
    single = own.__module__.startswith("torch.nn.") and not any(module.children())
    single |= isinstance(module, nn.ModuleList | nn.ModuleDict)  # These are never called.
    return "" if single or next(module.parameters(), None) is None else own.__name__


def repeated_blocks(module: nn.Module, path: str) -> Iterator[tuple[str, str, int]]:
    """Yield the outermost sequences of modules that have the same class.

    Each item has an expression for the sequence, the class name and the number of modules.
    """
    children, taken = list(module.named_children()), set[int]()
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        values = f"{path}.values()" if isinstance(module, nn.ModuleDict) else path
        kinds = ["" if child is None else _block_class(child) for child in module._modules.values()]
        for kind, run in itertools.groupby(range(len(kinds)), key=kinds.__getitem__):
            if kind and len(indices := list(run)) > 1:
                part = f"list({values})[{indices[0]}:{indices[-1] + 1}]"
                yield values if len(indices) == len(kinds) else part, kind, len(indices)
                taken |= {id(list(module._modules.values())[index]) for index in indices}
    for name, child in children:
        if id(child) not in taken:
            yield from repeated_blocks(child, path + child_path(module, name))
