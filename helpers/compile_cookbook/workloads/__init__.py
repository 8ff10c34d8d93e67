"""What gets trained: a model, its data, its loss and its optimizer."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from ..core.errors import UsageError, unknown
from ..core.settings import Settings
from . import llama
from .experts import with_experts
from .real import MODELS
from .transformer import small_transformer
from .workload import Workload

__all__ = ["MODELS", "Workload", "module_of", "resolve", "small_transformer"]

BUILT_IN: dict[str, Callable[[], Workload]] = {"small": small_transformer}


def module_of(model: object) -> str | None:
    """Name the module that defines a built-in model, if it comes from another package."""
    modules = {"llama": llama.MODULE} | {name: real.module for name, real in MODELS.items()}
    return modules.get(model) if isinstance(model, str) else None


def for_settings(settings: Settings, device: str = "cpu", stages_per_rank: int = 1) -> Workload:
    """Return the workload at the sizes in `settings`.

    Raise UsageError if the device mesh cannot divide it.
    """
    asked = {"sequence_length": settings.sequence_length, "depth": settings.depth}
    sizes: dict[str, Any] = {name: size for name, size in asked.items() if size}
    workload = resolve(settings.model, device)
    if settings.model in ("small", "llama"):
        workload = (
            small_transformer(**sizes)
            if settings.model == "small"
            else llama.llama(device, **sizes)
        )
    elif sizes:
        raise UsageError(
            f"{next(iter(sizes))} sizes only small and llama, not {workload.name}. Set it to None."
        )
    settings.topology.require_fit(
        workload.heads,
        blocks=workload.blocks,
        sequence_length=workload.sequence_length,
        experts=settings.experts,
        stages_per_rank=stages_per_rank,
    )
    return with_experts(workload, settings.experts) if settings.experts else workload


def resolve(model: object, device: str = "cpu") -> Workload:
    """Return the workload that a `model` parameter names. `device` decides a real model's size."""
    if isinstance(model, Workload):
        return model
    if not isinstance(model, str):
        raise UsageError(
            f"model must be a built-in name, 'module:function' or a Workload, not a "
            f"{type(model).__name__}. Workload(model=..., batch=..., loss=...) wraps your own."
        )
    if model in BUILT_IN:
        return BUILT_IN[model]()
    if model == "llama":
        return llama.llama(device)
    if model in MODELS:
        return MODELS[model].workload(model, device)
    module, _, function = model.partition(":")
    if not (module and function):
        raise unknown("model", model, [*BUILT_IN, "llama", *MODELS, "module:function"])
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        workload = getattr(importlib.import_module(module), function)()
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"model={model} could not be loaded: {type(error).__name__}: {error}. The module must "
            f"be importable or in the working directory, and the function must take no arguments."
        ) from error
    if not isinstance(workload, Workload):
        raise UsageError(
            f"model={model} returned a {type(workload).__name__}. It must return "
            f"compile_cookbook.Workload(model=..., batch=..., loss=...)."
        )
    return workload
