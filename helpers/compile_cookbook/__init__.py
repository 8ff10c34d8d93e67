"""Run a training function on real ranks and judge it against one process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.errors import CheckFailed, UsageError

if TYPE_CHECKING:
    from .recipe.cookbook import Cookbook
    from .recipe.job import Job
    from .report.result import Result
    from .script.check import check_script
    from .script.compare import compare_lines
    from .workloads import Workload

__all__ = [
    "CheckFailed",
    "Cookbook",
    "Job",
    "Result",
    "UsageError",
    "Workload",
    "check_script",
    "compare_lines",
]

# Neither the command line nor a process that a checked script starts should wait for these.
_LAZY = {
    "Cookbook": ".recipe.cookbook",
    "Job": ".recipe.job",
    "Result": ".report.result",
    "Workload": ".workloads",
    "check_script": ".script.check",
    "compare_lines": ".script.compare",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
