"""A user's own notebook under `run`, `sweep`, papermill and nbval."""

import ast
import csv
import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from click.testing import CliRunner

from compile_cookbook import UsageError
from compile_cookbook.cli import main
from compile_cookbook.commands.cells import own_modules
from compile_cookbook.commands.recipes import Recipe, all_recipes
from compile_cookbook.recipe.only import OnlyOneCheck

PARAMETERS = 'steps = 1\nbackend = "eager"\nvariant_backend = "eager"\ndevice = "cpu"\nlimit = 1'
CELLS = [
    "from compile_cookbook import Cookbook\nmine = Cookbook.from_notebook('mine', globals())",
    'def fail(job):\n    raise ValueError(f\'the limit is {"high" if limit > 1 else "low"}\')',
    "first = mine.check('first', lambda job: 1 / 0, recommended=False, world_size=1)",
    "assert first.verdict == 'error'",
    "second = mine.check('second', fail, recommended=False, world_size=1)",
    "mine.summary()",
]


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = [nbformat.v4.new_code_cell(source) for source in [PARAMETERS, *CELLS]]
    cells[0].metadata.tags, cells[-1].metadata.tags = ["parameters"], ["nbval-check-output"]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), "my.ipynb"
    )
    return tmp_path / "my.ipynb"


def command(*arguments):
    words = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=300)


def cookbook(name, *arguments):
    return CliRunner().invoke(main.commands[name], list(map(str, arguments)))


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (None, ["--only", "secnd"], "Did you mean second"),
        (None, ["-p", "only", "secnd"], "Did you mean second"),
        (None, ["-p", "limt", "2"], "Did you mean limit"),
        (("Cookbook.from_notebook", "Cookbook"), [], "It needs the line"),
        (("assert first", "assert assert"), [], "is not valid Python"),
        (('"cells"', "cells"), [], "is not a Jupyter notebook"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(notebook, change, options, words):
    if change:
        notebook.write_text(notebook.read_text().replace(*change))
    done = cookbook("run", notebook, *options)
    assert done.exit_code == 2 and words in done.output
    assert list(notebook.parent.iterdir()) == [notebook]


def test_a_switch_reaches_the_notebook_as_a_boolean():
    recipe = Recipe("mine", Path(), "", {"fused": True, "limit": 1, "word": "a"})
    parsed = [recipe.parse(*one) for one in [("fused", "false"), ("limit", "none"), ("word", "no")]]
    assert parsed == [False, None, "no"]
    with pytest.raises(UsageError, match="true or false"):
        recipe.settings({"fused": "maybe"})


def test_only_keeps_the_set_up_and_the_assertions_of_its_check():
    cells = [
        "first = [book.check('a', lr) for lr in (1, 2)]",
        "rates = [lr for lr in (3, 4)]\nsecond = book.check('b', rates)",
        "assert second.checkpoint_loads\nsecond = book.check('c', 0)\nassert second.steps",
    ]
    only = OnlyOneCheck("b")
    kept = [ast.unparse(only.visit(ast.parse(cell))) for cell in cells]
    assert kept == ["", cells[1], "assert second.checkpoint_loads"]


def test_the_modules_that_a_notebook_imports_are_found(notebook):
    notebook.write_text(notebook.read_text().replace("def fail", "import outer, torch\\ndef fail"))
    for name, text in {"outer": "import inner", "inner": "", "unused": ""}.items():
        notebook.with_name(f"{name}.py").write_text(text)
    assert [path.stem for path in own_modules(notebook)] == ["inner", "outer"]


def test_copy_gives_every_notebook_and_replaces_nothing(tmp_path):
    assert cookbook("copy", tmp_path / "new").exit_code == 0
    assert len(list(tmp_path.glob("new/notebooks/*/*.ipynb"))) == len(all_recipes())
    edited = tmp_path / "new/examples/train_ddp.py"
    edited.write_text("mine")
    assert cookbook("copy", tmp_path / "new").exit_code == 2 and edited.read_text() == "mine"


@pytest.mark.slow
def test_a_sweep_runs_one_check_of_it_with_its_own_parameter(notebook):
    before = notebook.read_bytes()
    grid = notebook.with_name("grid.yaml")
    grid.write_text("recipes: [my.ipynb]\nparameters: {only: second, limit: [1, 2]}")
    done = cookbook("sweep", grid, "--out", "out")
    assert done.exit_code == 0, done.output
    rows = list(csv.DictReader(notebook.with_name("out").joinpath("summary.csv").open()))
    assert [row["check"] for row in rows] == ["second", "second"]
    assert "is low" in rows[0]["reason"] and "is high" in rows[1]["reason"]
    assert notebook.read_bytes() == before


@pytest.mark.slow
def test_papermill_fails_if_only_names_no_check(notebook):
    done = command("papermill", notebook, "out.ipynb", "-p", "only", "third")
    assert done.returncode == 1 and "only=third names no check" in done.stderr


@pytest.mark.slow
def test_nbval_fails_when_an_error_changes_unless_told_not_to(notebook, root):
    assert command("papermill", notebook, "ran.ipynb", "-p", "only", "second").returncode == 0
    stored = notebook.with_name("ran.ipynb")
    nbval = ["pytest", "--nbval-lax", "--nbval-current-env", stored]
    assert command(*nbval).returncode == 0
    page = json.loads(stored.read_bytes())
    page["cells"][0]["source"] = PARAMETERS.replace("limit = 1", "limit = 2")
    stored.write_text(json.dumps(page))
    assert "Cell outputs differ" in command(*nbval).stdout
    lenient = command(*nbval, "--nbval-sanitize-with", root / "notebooks/any-verdict.cfg")
    assert lenient.returncode == 0, lenient.stdout
