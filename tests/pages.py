"""Running a page's own cells, as far as its first check, with some of their text changed."""

import ast
import contextlib
from pathlib import Path

import nbformat

from compile_cookbook import CheckFailed, Result
from compile_cookbook.commands.recipes import find


def source_of(name, function):
    cells = nbformat.read(find(name).path, as_version=4).cells
    (cell,) = (c for c in cells if c.cell_type == "code" and f"def {function}(" in c.source)
    (found,) = (n for n in ast.parse(cell.source).body if getattr(n, "name", "") == function)
    return ast.unparse(found)


def first_check(name, directory, changes=(), **parameters):
    cells = [c for c in nbformat.read(find(name).path, as_version=4).cells if c.cell_type == "code"]
    sources = [cell.source for cell in cells[1:]]
    sources = sources[: 1 + next(i for i, s in enumerate(sources) if "book.check(" in s)]
    for old, new in changes:
        assert sum(source.count(old) for source in sources) == 1, old
        sources = [source.replace(old, new) for source in sources]
    namespace = {"__name__": "__page__"}
    exec(cells[0].source, namespace)
    quick = {"device": "cpu", "backend": "eager", "steps": 2, "timeout": 150}
    namespace |= {**quick, "results_dir": Path(directory), **parameters}
    with contextlib.chdir(directory), contextlib.suppress(CheckFailed):
        for source in sources:
            if source.startswith("%%writefile"):
                heading, _, text = source.partition("\n")
                Path(heading.split()[1]).write_text(text)
            else:
                exec(source, namespace)
    (path,) = Path(directory).glob("*.json")
    return Result.load(path)
