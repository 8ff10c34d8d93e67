"""Cutting a notebook down to the cells that one of its checks needs."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import unknown

Cell = dict[str, Any]
_CHECKS = ("book.check", "book.report")
_RUNS = (*_CHECKS, "book.time", "check_script")


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def source(cell: Cell) -> str:
    return "".join(cell["source"])


def _statements(cell: Cell) -> list[ast.stmt]:
    is_python = cell["cell_type"] == "code" and not source(cell).startswith("%%")
    return ast.parse(source(cell)).body if is_python else []


def _calls(statement: ast.stmt, functions: tuple[str, ...]) -> list[ast.Call]:
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func) in functions]


def _checks(statement: ast.stmt) -> list[str]:
    """Return the names of the checks that a statement runs."""
    return [ast.literal_eval(call.args[0]) for call in _calls(statement, _CHECKS)]


def _names(statement: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    """Return the globals that a statement reads (`ast.Load`) or sets (`ast.Store`).

    A definition reads none, because a function's body does not run where it is defined.
    """
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name} if context is ast.Store else set()
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, context)}


def check_names(cells: list[Cell]) -> list[str]:
    return [name for cell in cells for one in _statements(cell) for name in _checks(one)]


def only(cells: list[Cell], check: str) -> list[Cell]:
    """Return the code cells up to `check`, without other checks or code that uses them."""
    if check not in (names := check_names(cells)):
        raise unknown("check", check, names)
    return list(_kept(cells, check))


def _kept(cells: list[Cell], check: str) -> Iterator[Cell]:
    # These are the names that the statements left out so far would have set.
    missing: set[str] = set()
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        is_last, left_out = check in check_names([cell]), set[int]()
        for statement in _statements(cell):
            other = check not in _checks(statement) and _checks(statement)
            runs = other or (not is_last and _calls(statement, _RUNS))
            if runs or missing & _names(statement, ast.Load):
                missing |= _names(statement, ast.Store)
                left_out |= set(range(statement.lineno, (statement.end_lineno or 0) + 1))
            else:
                missing -= _names(statement, ast.Store)
        lines = enumerate(source(cell).splitlines(keepends=True), start=1)
        kept = {**cell, "source": [line for number, line in lines if number not in left_out]}
        if _statements(kept) or not left_out:
            yield kept
        if is_last:
            return
