"""What commit 0d71c73 wrote, and the names that it showed, keep working.

That commit's own runs wrote data/released/. test_cli.py runs its notebook.
"""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import pytest

import published
from compile_cookbook import Result
from compile_cookbook.commands.sweep import summary
from compile_cookbook.commands.sweep.folder import Folder
from compile_cookbook.report.result import Timing

RELEASED = Path(__file__).with_name("data") / "released"
RESULTS = [*RELEASED.glob("results/*.json"), *RELEASED.glob("sweep/cells/*/*.json")]

# Each function's parameters, or a class's members.
NAMES = {
    "compile_cookbook:check_script": "script args world_size steps timeout",
    "compile_cookbook:Cookbook": "from_notebook check report time placed",
    "compile_cookbook:Cookbook.check": "name train recommended start needs_gpu accumulate "
    "clip_norm param_dtype restart_after restart_world_size",
    "compile_cookbook:Cookbook.time": "name checks bound cold",
    "compile_cookbook:Job": "model blocks optimizer batches dataset loss autocast record "
    "record_gradients record_checkpoint scratch",
    "compile_cookbook:Result": "load save to_json buckets held_share checkpoint_loads",
    "compile_cookbook:Workload.__init__": "model batch loss optimizer batch_size name heads",
    "compile_cookbook:CheckFailed": "args",
    "compile_cookbook:UsageError": "args",
    "compile_cookbook.workloads:small_transformer": "width depth heads dropout tied",
    "compile_cookbook.launch.hosted:Launch": "worker world_size through_ray on_two_nodes",
    "compile_cookbook.cli:main": "commands",
}


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", NAMES)
def test_a_released_name(name):
    found = pkgutil.resolve_name(name)
    members = inspect.signature(found).parameters if inspect.isfunction(found) else dir(found)
    assert set(NAMES[name].split()) <= set(members)


@pytest.mark.parametrize("path", [*RESULTS, RELEASED.parent / "schema1.json"], ids=lambda p: p.stem)
def test_a_result_opens_whole(path):
    result = Result.load(path)
    assert holds(json.loads(result.to_json()), json.loads(path.read_bytes()))
    assert result.reason in repr(result) and result.name in result._repr_html_()


def test_sentences_get_their_kinds():
    assert Result.load(RELEASED / "results/deepspeed.zero2.json").checkpoint_loads
    assert not Result.load(RELEASED / "results/script.json").checkpoint_loads
    (error,) = RELEASED.glob("sweep/cells/*/ddp.fullgraph_outside.json")
    assert Result.load(error).failures[0].exception == "Unsupported"


def test_a_timing_opens_whole():
    (path,) = RELEASED.glob("results/timings/*.json")
    timing = Timing.load(path)
    assert json.loads(timing.to_json()) == json.loads(path.read_bytes())
    assert "100 Mbit" in repr(timing) and "<svg" in timing._repr_html_()


def test_a_sweep_folder_gives_the_same_summaries_and_can_be_published(tmp_path):
    root = shutil.copytree(RELEASED / "sweep", tmp_path / "sweep")
    (cell,), (record,) = Folder(root).listing(), root.glob("finished/*.json")
    assert Folder(root).find(record.stem) == cell
    summary.write([(cell, cell.results(root))], root)
    for name in ("summary.csv", "junit.xml"):
        assert (root / name).read_text() == (RELEASED / "sweep" / name).read_text()
    published.store("old", root, tmp_path)
    assert len(published.load("old", directory=tmp_path).results) == 11
