"""The grid for one GPU names real things, keeps its time limit, and publishes only GPU results."""

import json
import shlex
import subprocess
import sys

import pytest
import yaml

import one_gpu_table
from compile_cookbook import UsageError
from labels import labels
from leftovers import assert_nothing_left


def test_every_command_names_a_file_or_a_check_that_exists(root):
    grid = yaml.safe_load((root / "grids/one_gpu.yaml").read_text())
    assert grid["time_limit"] == 600
    for line in grid["commands"]:
        name, *words = shlex.split(line)
        if name == "run":
            assert words[-1] in labels(words[0]), line
        else:
            assert (root / words[-1].split()[0]).is_file(), line


@pytest.mark.slow
def test_what_is_left_at_the_limit_is_stopped_and_a_cpu_run_is_not_published(
    root, tmp_path, marked_env
):
    (tmp_path / "hangs.py").write_text("import time, torch\ntime.sleep(3600)\n")
    lines = ["check missing.py", *[f"check {tmp_path}/hangs.py"] * 200]
    (grid := tmp_path / "grid.yaml").write_text(yaml.dump({"time_limit": 30, "commands": lines}))
    command = [sys.executable, root / "tools/one_gpu.py", "--device=cpu", f"--grid={grid}"]
    done = subprocess.run([*command, f"--out={tmp_path}/out"], env=marked_env, timeout=120)
    words = [row["words"] for row in json.loads((tmp_path / "out/one-gpu.json").read_text())]
    assert done.returncode == 1
    assert [*words[:2], words[-1]] == ["no result, exit status 2", "out of time", "not reached"]
    assert_nothing_left(marked_env)
    with pytest.raises(UsageError, match="no result from a GPU"):
        one_gpu_table.store(tmp_path / "out", tmp_path)


def test_the_table_tells_a_gpu_result_from_a_cpu_result(tmp_path):
    assert "has not been run" in one_gpu_table.one_gpu(tmp_path)
    rows = [
        {"command": f"check <{device}>", "kind": "use", "words": "pass", "device": device}
        for device in ("cuda", "cpu")
    ]
    (run := tmp_path / "run").mkdir()
    (run / "one-gpu.json").write_text(json.dumps(rows))
    one_gpu_table.store(run, tmp_path)
    table = one_gpu_table.one_gpu(tmp_path)
    assert table.count('"badge use"') == 1 and "but not on a GPU" in table and "<cuda>" not in table
