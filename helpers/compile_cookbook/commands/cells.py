"""Reading a notebook's code without running it."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..recipe.only import book_made_in, checks_in

Cell = dict[str, Any]


def read(path: Path) -> list[Cell]:
    return json.loads(path.read_bytes())["cells"]


def source(cell: Cell) -> str:
    return "".join(cell["source"])


def python(cell: Cell) -> str:
    """Return a cell's code with IPython's magics turned into calls, or nothing for prose."""
    from IPython.core.inputtransformer2 import TransformerManager  # `check` should not wait for it.

    return TransformerManager().transform_cell(source(cell)) if cell["cell_type"] == "code" else ""


def book_name(cells: list[Cell]) -> str | None:
    names = [book_made_in(ast.parse(python(cell))) for cell in cells]
    return next(filter(None, names), None)


def checks(cells: list[Cell]) -> Iterator[tuple[str | None, ast.Call]]:
    book = book_name(cells) or "book"
    for cell in cells:
        yield from checks_in(ast.parse(python(cell)), book)
