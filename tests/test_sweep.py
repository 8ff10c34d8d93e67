"""A tiny real sweep: a failing cell, a kill, a resume, a changed input, and the summaries."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from compile_cookbook.commands.recipes import find
from compile_cookbook.commands.sweep import folder, summary
from compile_cookbook.commands.sweep.folder import Finished, Folder
from compile_cookbook.commands.sweep.grid import Cell
from compile_cookbook.core.settings import Settings
from compile_cookbook.launch.processes import wait_until
from leftovers import assert_nothing_left

COMMAND = [Path(sys.executable).with_name("compile-cookbook"), "sweep", "grid.yaml", "--out", "out"]
GRID = """
recipes: [real_models]
parameters:
  model: [wrong:workload, right:workload]
  backend: eager
  optimize_ddp: off
  steps: 1
"""
WRONG = """
import torch
from training import Net, tiny

class Wrong(Net):
    def forward(self, x):
        return super().forward(x) * (2 if torch.compiler.is_compiling() else 1)

def workload():
    return tiny(Wrong)
"""
RIGHT = "from training import tiny as workload\n"


@pytest.fixture
def place(tmp_path):
    for name, text in {"grid.yaml": GRID, "wrong.py": WRONG, "right.py": RIGHT}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def sweep(place, env):
    done = subprocess.run(COMMAND, cwd=place, env=env, capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_sweep_resumes(place, marked_env, signum):
    out = place / "out"
    with subprocess.Popen(COMMAND, cwd=place, env=marked_env, stdout=subprocess.DEVNULL) as first:
        assert wait_until(lambda: len(list(out.glob("cells/*/*.ipynb"))) == 2, 300)
        with pytest.raises(Exception, match="Another sweep"), Folder(out).locked():
            pass
        first.send_signal(signum)
    assert_nothing_left(marked_env)
    (kept,) = out.glob("finished/*.json")
    before = kept.read_bytes()

    status, output = sweep(place, marked_env)
    assert (status, output.count("from an earlier run")) == (1, 1), output
    assert kept.read_bytes() == before
    rows = list(csv.DictReader((out / "summary.csv").read_text().splitlines()))
    assert [(row["model"], row["outcome"], row["verdict"]) for row in rows] == [
        ("wrong:workload", "failed", "mismatch"),
        ("right:workload", "passed", "pass"),
    ]
    junit = ElementTree.parse(out / "junit.xml").getroot()
    assert (junit.get("tests"), junit.get("failures"), junit.get("errors")) == ("2", "1", "0")

    if signum == signal.SIGKILL:
        (place / "wrong.py").write_text(RIGHT)
        status, output = sweep(place, marked_env)
        assert (status, output.count("from an earlier run")) == (0, 1), output


@pytest.mark.slow
def test_a_cell_past_its_limit_or_this_machine_does_not_stop_the_rest(place, marked_env):
    (place / "grid.yaml").write_text(
        "recipes: ddp\nparameters: {device: [cpu, cuda]}\ntime_limit: 5"
    )
    status, output = sweep(place, marked_env)
    cells = Folder(place / "out").listing()
    assert (status, [cell.outcome for cell in cells]) == (1, ["timed out", "not judged"]), output
    assert "time_limit of 5 s" in cells[0].problem and "needs a GPU" in cells[1].problem
    assert_nothing_left(marked_env)


@pytest.mark.slow
def test_keep_going_runs_the_rest_of_a_page_whose_recipe_failed(place, marked_env):
    parameters = "model: 'wrong:workload', backend: eager, variant_backend: eager, steps: 1"
    grid = f"recipes: ddp\nkeep_going: true\nparameters: {{{parameters}}}"
    (place / "grid.yaml").write_text(grid)
    status, output = sweep(place, marked_env)
    (cell,) = Folder(place / "out").listing()
    recipe, *others = cell.results(place / "out")
    assert (status, cell.problem, recipe.recommended) == (1, "", True), output
    assert recipe.verdict != "pass" and others


def test_a_mistake_runs_nothing(place, marked_env):
    (place / "grid.yaml").write_text("recipes: [ddp, nope]")
    status, output = sweep(place, marked_env)
    assert (status, "Unknown recipe 'nope'" in output, "Traceback" in output) == (2, True, False)
    assert not (place / "out").exists()


def test_what_makes_a_cell_run_again(tmp_path, monkeypatch):
    notebook = Path(shutil.copy(find("ddp").path, tmp_path))
    cell = Cell(replace(find("ddp"), path=notebook), {}, Settings(), 1)

    def key(**changes):
        folder._environment.cache_clear()
        return folder.fingerprint(cell, Settings(**changes))

    def edit(change):
        content = json.loads(notebook.read_bytes())
        change(content["cells"][2])
        notebook.write_text(json.dumps(content))

    keys = [key()]
    edit(lambda one: one.update(outputs=[]))
    assert key() == keys[0]
    keys.append(key(seed=1))
    edit(lambda one: one["source"].append("\nprint()"))
    keys.append(key())
    for version in ("1", "2"):
        (tmp_path / "extra.dist-info").mkdir(exist_ok=True)
        (tmp_path / "extra.dist-info/METADATA").write_text(f"Name: extra\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        keys.append(key())
    folder._environment.cache_clear()
    assert len(set(keys)) == 5


def test_a_record_whose_result_is_gone_does_not_count(tmp_path, root):
    place, result = Folder(tmp_path), Path(shutil.copy(root / "tests/data/schema1.json", tmp_path))
    with place.locked():
        place.store("key", Finished("ddp", "ddp", {}, 0, files=[result.name]))
    assert place.find("key").outcome == "passed"
    result.write_text("{")
    assert place.find("key") is None


def test_text_stays_text_in_the_summaries():
    problem = '=cmd("<b>&\x1b[0m\n")'
    rows = [(Finished("ddp", "ddp", {}, 1, problem), [])]
    assert list(csv.reader(summary.to_csv(rows).splitlines(keepends=True)))[1][5] == f"'{problem}"
    error = ElementTree.fromstring(summary.to_junit(rows)).find(".//error")
    assert error.text == problem.replace("\x1b", "?")
