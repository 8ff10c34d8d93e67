"""Run recipes with their default parameters, and store the outputs in their notebooks.

The tables and each page's first screen get their results from the same run.
"""

import importlib.util
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat

import published
import reproductions
import snippets
import tables
from compile_cookbook import Result, UsageError
from compile_cookbook.commands import cells, recipes
from compile_cookbook.commands.execute import execute
from compile_cookbook.core import stacks
from compile_cookbook.core.formats.timings import FOLDER
from compile_cookbook.core.system.files import write_atomic
from compile_cookbook.report.progress import RESULTS_COPY
from compile_cookbook.report.result import Timing
from compile_cookbook.report.timing import tables as timing_tables
from evidence import evidence

KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drop papermill's timestamps and paths, and the emptied progress lines."""
    language = {key: notebook.metadata.language_info[key] for key in ("name", "version")}
    notebook.metadata = {"kernelspec": KERNEL, "language_info": language}
    for cell in notebook.cells:
        cell.metadata = {"tags": tags} if (tags := cell.metadata.get("tags")) else {}
        if cell.cell_type == "code":
            cell.outputs = [o for o in cell.outputs if o.get("data") != {"text/plain": ""}]


def _fill(lead: str, marker: str, text: str) -> str:
    block = f"<!-- {marker} -->\n\n{text}\n\n<!-- end -->"
    return re.sub(f"<!-- {marker} -->.*?<!-- end -->", lambda _: block, lead, flags=re.DOTALL)


def current_lead(recipe: recipes.Recipe, lead: str) -> str:
    """Return a page's first cell, with its snippet and what it says of its runs up to date."""
    return _fill(snippets.fill(lead, recipe.name), "evidence", evidence(recipe.name))


def store(recipe: recipes.Recipe, notebook: nbformat.NotebookNode) -> None:
    notebook.cells[0].source = current_lead(recipe, notebook.cells[0].source)
    write_atomic(recipe.path, (nbformat.writes(notebook) + "\n").encode())


def update_leads() -> None:
    for page in recipes.all_recipes().values():
        store(page, nbformat.read(page.path, as_version=4))


def missing(recipe: recipes.Recipe) -> list[str]:
    """Say what the page needs and this machine lacks, so that no stored output goes without it."""
    code = "\n".join(map(cells.python, cells.read(recipe.path)))
    found = [stacks.framework_of(recipe.name).absence()]
    if not snippets.example(recipe.name).is_file():
        found.append(f"There is no examples/{snippets.example(recipe.name).name}.")
    programs = {"g++": "g++"}  # Inductor compiles C++ on a CPU.
    if "book.time(" in code or "on_two_nodes" in code:
        programs |= {"ip": "iproute2", "tc": "iproute2"}
    for program, package in programs.items():
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
            found.append(f"The program {program} is missing. Install the package {package}.")
    models = {"transformers": r"\bllama\b", "timm": r"model = .vit\b"}
    for module, use in models.items():
        if recipe.name != "xla" and re.search(use, code) and not importlib.util.find_spec(module):
            found.append(f"{module} is missing. Run: pip install {module}")
    return [problem for problem in found if problem]


def refresh(recipe: recipes.Recipe) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, recipe.path.name)
        os.environ[RESULTS_COPY] = directory
        if error := execute(recipe.path, output, {}, lambda line: None):
            print(f"{recipe.name} is left as it was: {error}", file=sys.stderr)
            return False
        notebook = nbformat.read(output, as_version=4)
        paths = sorted(Path(directory).rglob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        results = [Result.load(path) for path in paths if path.parent.name != FOLDER]
        timings = [Timing.load(path) for path in paths if path.parent.name == FOLDER]
    tidy(notebook)
    if timings:
        lead = notebook.cells[0]
        lead.source = _fill(lead.source, "timing", timing_tables.conclusion(timings[0]))
    published.store_page("xla" if recipe.name == "xla" else "recipes", recipe.name, results)
    store(recipe, notebook)
    tables.update_pages()
    print(f"{recipe.name} is refreshed")
    return True


def main(names: list[str]) -> int:
    if names == ["troubleshooting"]:
        reproductions.refresh()
        tables.update_pages()
        return 0
    if names == ["snippets"]:
        update_leads()
        return 0
    known = recipes.all_recipes()
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"There is no page {unknown[0]}. The pages are: {', '.join(known)}.")
    chosen = [known[name] for name in names or known if names or name != "xla"]
    if problems := [f"{one.name}: {problem}" for one in chosen for problem in missing(one)]:
        raise UsageError("\n".join(["No page was run.", *problems]))
    if not names:
        print("xla is left as it was: `scripts/xla refresh` runs it in its own environment")
    refreshed = [refresh(recipe) for recipe in chosen]
    return 0 if all(refreshed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UsageError as problem:
        print(f"Error: {problem}", file=sys.stderr)
        sys.exit(2)
