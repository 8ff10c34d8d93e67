"""Reading a notebook's code without running it."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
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


def _imported(code: str | bytes) -> Iterator[str]:
    """Yield the top-level name of each module that the code imports."""
    with suppress(SyntaxError, ValueError):  # Running the notebook reports it.
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def own_modules(path: Path) -> list[Path]:
    """List the files beside a notebook, or in the working directory, that its imports lead to."""
    names = [name for cell in read(path) for name in _imported(python(cell))]
    found: set[Path] = set()
    for name in names:  # The list grows as the files are read.
        for folder in (path.parent, Path.cwd()):
            for file in {*folder.glob(f"{name}.py"), *(folder / name).rglob("*.py")} - found:
                found.add(file)
                names += _imported(file.read_bytes())
    return sorted(found)


def checks(cells: list[Cell]) -> Iterator[tuple[str | None, ast.Call]]:
    book = book_name(cells) or "book"
    for cell in cells:
        yield from checks_in(ast.parse(python(cell)), book)
