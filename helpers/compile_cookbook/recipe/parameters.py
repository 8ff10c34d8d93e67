"""Reading the parameters of the notebook that is running this code."""

import ast
from collections.abc import Mapping
from typing import Any

from ..core.errors import unknown
from ..core.settings import NAMES

_PAPERMILL_CELL = "# Parameters\n"
# A notebook takes these even if its parameters cell does not list them.
ALWAYS_ALLOWED = ("results_dir", "only")


def assignments(source: str) -> dict[str, ast.expr]:
    """Return the plain `name = value` assignments in a cell."""
    try:
        body = ast.parse(source).body
    except SyntaxError:
        return {}
    return {
        target.id: node.value
        for node in body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }


def read_parameters(namespace: Mapping[str, Any]) -> dict[str, object]:
    """The parameters in a notebook's globals.

    papermill only warns about a name that the notebook does not have, and runs it with the
    defaults. Here, a name that its injected cell introduces is an error.
    """
    declared: dict[str, object] = {}
    for source in namespace.get("In", []):
        names = assignments(source)
        if declared and source.startswith(_PAPERMILL_CELL):
            for name in names:
                if name not in declared and name not in ALWAYS_ALLOWED:
                    raise unknown("parameter", name, declared)
        declared |= names
    return {name: namespace[name] for name in NAMES if name in namespace}
