"""Run a training function on real ranks and judge it against one process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.errors import CheckFailed, UsageError
from .report.result import Result

if TYPE_CHECKING:
    from .recipe.cookbook import Cookbook
    from .recipe.job import Job
    from .script.check import check_script
    from .workloads import Workload

__all__ = ["CheckFailed", "Cookbook", "Job", "Result", "UsageError", "Workload", "check_script"]

# These import torch, which the command line should not wait for before it reports a typo.
_LAZY = {
    "Cookbook": ".recipe.cookbook",
    "Job": ".recipe.job",
    "Workload": ".workloads",
    "check_script": ".script.check",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
