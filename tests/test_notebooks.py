"""The committed notebooks are complete recipe pages. nbval, not this file, runs them."""

import ast
import re
from dataclasses import asdict

import nbformat
import pytest

import published
import refresh
from compile_cookbook.commands import cells as reading
from compile_cookbook.commands.recipes import all_recipes
from compile_cookbook.core.settings import Settings
from compile_cookbook.recipe.only import OnlyOneCheck, checks_in
from labels import labels
from notebook_page import HARNESS, first_picture
from undefined import undefined_names

# Their examples run with Inductor, in test_examples.py.
WITHOUT_INDUCTOR = ("variable_length", "loss_normalization", "diffusion", "trl")


@pytest.fixture(params=all_recipes().values(), ids=all_recipes())
def recipe(request):
    return request.param


@pytest.fixture
def cells(recipe):
    return nbformat.read(recipe.path, as_version=4).cells


def code(cells):
    return [cell for cell in cells if cell.cell_type == "code"]


def prose(cells):
    return "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def test_nbval_compares_one_table_that_has_every_check(recipe, cells):
    *others, last = code(cells)
    assert (last.source, last.metadata.tags) == (
        "book.summary()",
        ["summary", "nbval-check-output"],
    )
    assert not [cell for cell in others if "NBVAL" in cell.source]
    lines = last.outputs[0].data["text/plain"].splitlines()[1:]
    shown = dict(line.strip().split(": ", 1) for line in lines)
    names = [name for name, _ in reading.checks(cells)]
    assert list(shown) == names
    for name in names:
        stored = published.load("recipes", "xla").find(recipe=recipe.name, name=name)
        assert shown[name].endswith(stored["cost"])
        if stored["recommended"] and stored["verdict"] != "unsupported":
            assert re.match(r"pass(, CUDA emulated)?\. ", shown[name]), (
                "What a page recommends must be green."
            )


def test_every_check_has_a_label_in_words(recipe, cells):
    found = labels(recipe.name)
    assert list(found) == [name for name, _ in reading.checks(cells)]
    assert len(set(found.values())) == len(found)
    assert not [label for label in found.values() if "_" in re.sub("`.*?`", "", label)]


def test_the_first_cell_is_up_to_date(recipe, cells):
    lead = cells[0].source
    assert lead == refresh.current_lead(recipe, lead), "Run scripts/refresh snippets."
    assert "**Ran on:**" in lead and "**Other torch releases:**" in lead
    assert f"(../../examples/train_{recipe.name}.py)" in lead
    if "book.time(" in "".join(cell.source for cell in code(cells)) and "<!-- timing" in lead:
        assert re.match(r"# .*\n\n<!-- timing -->\n\n\S", lead)


def test_the_page_has_its_sections_and_each_trap_its_fix(recipe, cells):
    sections = dict(re.findall(r"(?ms)^## (.+?)$(.*?)(?=^## |\Z)", prose(cells)))
    assert list(sections)[:3] == ["Why", *HARNESS]
    for trap in sections.get("Traps", "").split("\n### ")[1:]:
        assert re.search(r"(?s)```diff\n.*?^[+-]", trap, re.MULTILINE), trap
    results = published.load("recipes", "xla").results
    ran = any(r["verdict"] == "pass" for r in results if r["recipe"] == recipe.name)
    assert not ran or "<svg" in first_picture(cells).outputs[0].data["text/html"]
    assert not [cell for cell in code(cells) if "partial(train" in cell.source]


def test_only_leaves_one_check_and_no_undefined_name(cells):
    for name, _ in reading.checks(cells):
        only = OnlyOneCheck(name)
        kept = [only.visit(ast.parse(reading.python(cell))) for cell in cells]
        assert [found for cell in kept for found, _ in checks_in(cell)] == [name]
        assert undefined_names("\n".join(map(ast.unparse, kept))) <= {"get_ipython"}, name


def test_the_parameters_are_the_standard_ones(recipe):
    own = {"world_size": 2, "tp_size": 1, "ray_address": None}
    own |= {"pp_size": 1, "cp_size": 1, "sequence_length": None, "depth": None, "experts": None}
    own |= {"model": "small"} if recipe.name in ("real_models", "lora", "startup") else {}
    own |= {"batch_size": None} if recipe.name == "overlap" else {}
    own |= {"mode": "default"} if recipe.name == "cuda_graphs" else {}
    own |= {"backend": "inductor", "model": "small"} if recipe.name in WITHOUT_INDUCTOR else {}
    own |= {"link_mbit": 1000, "rounds": 20}
    assert recipe.defaults | own == asdict(Settings())


def test_the_outputs_come_from_one_whole_run(cells):
    assert [cell.execution_count for cell in code(cells)] == list(range(1, len(code(cells)) + 1))
    outputs = [output for cell in code(cells) for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]


def test_the_outputs_are_from_the_pinned_torch(recipe, root, cells):
    pins = root / ("requirements-xla.txt" if recipe.name == "xla" else "requirements.txt")
    (pinned,) = re.findall(r"^torch==(\S+)", pins.read_text(), re.MULTILINE)
    outputs = str([cell.outputs for cell in code(cells)])
    assert set(re.findall(r", torch (\d[\d.]+\d)", outputs)) == {pinned}


def test_the_file_is_small_and_names_no_local_path(recipe):
    text = recipe.path.read_text()
    assert len(text) < 400_000
    assert not re.search(r"/(?:work|root|home|tmp|opt|Users)/[\w.-]+", text)


def test_refresh_runs_nothing_if_a_page_lacks_a_program(monkeypatch):
    monkeypatch.setenv("PATH", "")
    page = all_recipes()["ddp"].path
    before = page.read_bytes()
    with pytest.raises(refresh.UsageError, match=r"No page was run.\nddp: The program g\+\+"):
        refresh.main(["ddp"])
    assert page.read_bytes() == before
