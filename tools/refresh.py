"""Run recipes with their default parameters, and store the outputs in their notebooks.

A page on the front page's table gets its row from the same run.
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat

import published
import reproductions
import snippets
import tables
from compile_cookbook import Result, UsageError
from compile_cookbook.commands import recipes
from compile_cookbook.commands.execute import execute
from compile_cookbook.core.stacks import STACKS
from compile_cookbook.core.system.files import write_atomic
from compile_cookbook.report.progress import RESULTS_COPY

KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drop papermill's timestamps and paths, and the emptied progress lines."""
    language = {key: notebook.metadata.language_info[key] for key in ("name", "version")}
    notebook.metadata = {"kernelspec": KERNEL, "language_info": language}
    for cell in notebook.cells:
        cell.metadata = {"tags": tags} if (tags := cell.metadata.get("tags")) else {}
        if cell.cell_type == "code":
            cell.outputs = [o for o in cell.outputs if o.get("data") != {"text/plain": ""}]


def store(recipe: recipes.Recipe, notebook: nbformat.NotebookNode) -> None:
    notebook.cells[0].source = snippets.fill(notebook.cells[0].source, recipe.name)
    write_atomic(recipe.path, (nbformat.writes(notebook) + "\n").encode())


def refresh(recipe: recipes.Recipe) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, recipe.path.name)
        os.environ[RESULTS_COPY] = directory
        if error := execute(recipe.path, output, {}, lambda line: None):
            print(f"{recipe.name} is left as it was: {error}", file=sys.stderr)
            return False
        notebook = nbformat.read(output, as_version=4)
        results = [Result.load(path) for path in sorted(Path(directory).glob("*.json"))]
    tidy(notebook)
    store(recipe, notebook)
    if any(stack.recipe == recipe.name for stack in STACKS):
        published.store_page("xla" if recipe.name == "xla" else "recipes", recipe.name, results)
        tables.update_pages()
    print(f"{recipe.name} is refreshed")
    return True


if __name__ == "__main__":
    if sys.argv[1:] == ["troubleshooting"]:
        reproductions.refresh()
        tables.update_pages()
        sys.exit()
    if sys.argv[1:] == ["snippets"]:
        for page in recipes.all_recipes().values():
            store(page, nbformat.read(page.path, as_version=4))
        sys.exit()
    try:
        chosen = [recipes.find(name) for name in sys.argv[1:] or recipes.all_recipes()]
    except UsageError as error:
        sys.exit(f"Error: {error}")
    if not sys.argv[1:]:
        chosen = [recipe for recipe in chosen if recipe.name != "xla"]
        print("xla is left as it was: `scripts/xla refresh` runs it in its own environment")
    refreshed = [refresh(recipe) for recipe in chosen]
    sys.exit(0 if all(refreshed) else 1)
