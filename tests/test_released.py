"""What a released commit wrote still opens whole, and its notebooks still run.

Each folder in data/released/ was written by runs of the commit that it is named after.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import published
from compile_cookbook import Result
from compile_cookbook.commands.sweep import summary
from compile_cookbook.commands.sweep.folder import Folder
from compile_cookbook.report.advice import Advice
from compile_cookbook.report.result import Timing

RELEASED = Path(__file__).with_name("data") / "released"
FIRST, SECOND = RELEASED / "0d71c73", RELEASED / "c21d681"
RESULTS = [*RELEASED.glob("*/results/*.json"), *RELEASED.glob("*/sweep/cells/*/*.json")]


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def opens_whole(kind, path):
    loaded = kind.load(path)
    assert holds(json.loads(loaded.to_json()), json.loads(path.read_bytes()))
    return loaded


@pytest.mark.parametrize("path", [*RESULTS, RELEASED.parent / "schema1.json"], ids=lambda p: p.stem)
def test_a_result_opens_whole(path):
    result = opens_whole(Result, path)
    assert result.reason in repr(result) and result.name in result._repr_html_()


def test_sentences_get_their_kinds():
    assert Result.load(FIRST / "results/deepspeed.zero2.json").checkpoint_loads
    assert not Result.load(FIRST / "results/script.json").checkpoint_loads
    (error,) = FIRST.glob("sweep/cells/*/ddp.fullgraph_outside.json")
    assert Result.load(error).failures[0].exception == "Unsupported"


def test_warnings_causes_and_files_are_still_shown():
    warned, failed = (Result.load(SECOND / f"results/{name}.json") for name in ("warning", "cause"))
    assert warned.warnings[0].message in repr(warned)
    assert "left where it made them: last.pt" in repr(warned)
    assert failed.cause.part == "AOTAutograd" and failed.fix in repr(failed)


def test_advice_opens_whole():
    advice = opens_whole(Advice, SECOND / "advice.json")
    assert all(row.name in repr(advice) for row in advice.orders) and advice.best


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)
def test_a_timing_opens_whole(release):
    (path,) = release.glob("results/timings/*.json")
    timing = opens_whole(Timing, path)
    assert timing.links[0] in repr(timing).lower() + repr(timing) and "<svg" in timing._repr_html_()


@pytest.mark.parametrize(("release", "checks"), [(FIRST, 11), (SECOND, 1)])
def test_a_sweep_folder_gives_the_same_summaries_and_can_be_published(release, checks, tmp_path):
    root = shutil.copytree(release / "sweep", tmp_path / "sweep")
    (cell,), (record,) = Folder(root).listing(), root.glob("finished/*.json")
    assert Folder(root).find(record.stem) == cell
    summary.write([(cell, cell.results(root))], root)
    for name in ("summary.csv", "junit.xml"):
        assert (root / name).read_text() == (release / "sweep" / name).read_text()
    published.store("old", root, tmp_path)
    assert len(published.load("old", directory=tmp_path).results) == checks


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsdp1", "your_script"])
def test_a_released_notebook_gives_its_stored_verdicts_under_nbval(name, tmp_path):
    notebook = shutil.copy(SECOND / f"{name}.ipynb", tmp_path)
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", notebook]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout
