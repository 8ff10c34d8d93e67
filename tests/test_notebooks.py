"""The committed notebooks are complete recipe pages. nbval, not this file, runs them."""

import ast
import re
import subprocess
import sys
from dataclasses import asdict

import nbformat
import pytest

from compile_cookbook.commands.cells import check_names, only, read, source
from compile_cookbook.commands.recipes import all_recipes
from compile_cookbook.core.settings import Settings
from snippets import snippet

VERDICT_CELL = "# NBVAL_CHECK_OUTPUT\n"


@pytest.fixture(params=all_recipes().values(), ids=all_recipes())
def recipe(request):
    return request.param


@pytest.fixture
def cells(recipe):
    return nbformat.read(recipe.path, as_version=4).cells


def code(cells):
    return [cell for cell in cells if cell.cell_type == "code"]


def checks(cell):
    if cell.source.startswith("%%writefile"):
        return []
    calls = (node for node in ast.walk(ast.parse(cell.source)) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func) in ("book.check", "book.report")]


def is_recommended(call):
    """A page may share `recommended=False` among its variants, through `**options`."""
    return not any(k.arg in ("recommended", None) for k in call.keywords)


def test_every_check_is_followed_by_its_verdict_cell(cells):
    names = []
    for cell, following in zip(code(cells), [*code(cells)[1:], None], strict=True):
        if calls := checks(cell):
            assert following.source.startswith(VERDICT_CELL), cell.source
            assert following.metadata.tags == ["verdict", *cell.metadata.get("tags", [])]
            printed = "".join(output.text for output in following.outputs).splitlines()
            for call, line in zip(calls, printed, strict=True):
                names.append(call.args[0].value)
                verdict = "pass" if is_recommended(call) else r"(?!error)\w+|error \(.+\)"
                assert re.fullmatch(f"{names[-1]}: ({verdict})", line)
                assert any(
                    o.data["text/plain"].startswith(line.partition(" (")[0]) for o in cell.outputs
                )
    assert len(set(names)) == len(names) > 0


def test_the_lines_to_copy_are_lines_of_the_script_that_ran(recipe, cells):
    (shown,) = re.findall(r"```python\n(.*?)```", cells[0].source, re.DOTALL)
    assert shown == snippet(recipe.name), "Run scripts/refresh snippets."
    assert ast.parse(shown).body and "job" not in shown
    assert f"(../../examples/{recipe.name}.py)" in cells[0].source
    assert re.search("pip install|scripts/xla run", cells[0].source)


def test_only_leaves_one_check_and_no_undefined_name(recipe):
    page = read(recipe.path)["cells"]
    for name in check_names(page):
        kept = only(page, name)
        assert check_names(kept) == [name]
        text = "\n".join(source(cell) for cell in kept if not source(cell).startswith("%%"))
        command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, (name, done.stdout)


def test_the_parameters_are_the_standard_ones(recipe):
    own = {"world_size": 2, "tp_size": 1, "ray_address": None}
    own |= {"pp_size": 1, "cp_size": 1, "sequence_length": None, "depth": None, "experts": None}
    own |= {"model": "small"} if recipe.name in ("real_models", "lora", "startup") else {}
    own |= {"batch_size": None} if recipe.name == "overlap" else {}
    own |= {"mode": "default"} if recipe.name == "cuda_graphs" else {}
    own |= {"link_mbit": 1000, "rounds": 20}
    assert recipe.defaults | own == asdict(Settings())


def test_the_outputs_come_from_one_whole_run(cells):
    assert [cell.execution_count for cell in code(cells)] == list(range(1, len(code(cells)) + 1))
    outputs = [output for cell in code(cells) for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]


def test_the_outputs_are_from_the_pinned_torch(recipe, root):
    pins = root / ("requirements-xla.txt" if recipe.name == "xla" else "requirements.txt")
    (pinned,) = re.findall(r"^torch==(\S+)", pins.read_text(), re.MULTILINE)
    assert set(re.findall(r", torch (\d[\d.]+\d)", recipe.path.read_text())) == {pinned}


def test_the_file_is_small_and_names_no_local_path(recipe):
    text = recipe.path.read_text()
    assert len(text) < 400_000
    assert not re.search(r"/(?:work|root|home|tmp|opt|Users)/[\w.-]+", text)
