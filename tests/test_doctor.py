"""`compile-cookbook doctor`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import published
import tables
from compile_cookbook.commands.doctor import machine as findings
from compile_cookbook.commands.doctor.recipes import defaults
from compile_cookbook.launch.machine import Machine
from leftovers import assert_nothing_left
from test_cli import cookbook


@pytest.mark.slow
def test_it_needs_no_kernel_and_its_results_can_be_published(tmp_path, marked_env):
    for name in ("ipykernel", "papermill"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    env = marked_env | {"PYTHONPATH": str(tmp_path), "SLURM_NTASKS": "4", "COLUMNS": "200"}
    status, output = cookbook("doctor", cwd=tmp_path, env=env)
    assert status == 0 and "3 of 3 recipes passed on 2 × cpu over gloo, with inductor" in output
    folder = tmp_path / "cookbook-runs/doctor"
    found = {f["topic"]: f for f in json.loads((folder / "machine.json").read_text())["findings"]}
    assert {"Driver", "CUDA", "NCCL", "C++ compiler", "/dev/shm", "Scratch"} < found.keys()
    assert "SLURM_NTASKS" in found["Scheduler"]["text"] and found["Scheduler"]["fix"] in output
    published.store("doctor", folder, tmp_path / "sweeps")
    stored = published.load("doctor", directory=tmp_path / "sweeps").results
    assert [result["verdict"] for result in stored] == ["pass"] * 3
    assert "neither has a single GPU" in tables.gpu_runs(tmp_path / "sweeps")
    assert_nothing_left(env)


@pytest.mark.slow
def test_a_missing_compiler_fails_it_and_the_recipes_still_run(tmp_path, marked_env):
    env = marked_env | {"CXX": "no-such-compiler", "COLUMNS": "200"}
    status, output = cookbook("doctor", "-p", "steps", "1", cwd=tmp_path, env=env)
    assert status == 1 and "To fix: C++ compiler" in output, output
    assert "3 of 3 recipes passed on 2 × cpu over gloo, with aot_eager" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["world_size", "3"], "that fit: 1, 2, 4"), (["step", "1"], "Did you mean steps?")],
)
def test_a_bad_parameter_is_wrong_usage(arguments, words, tmp_path):
    status, output = cookbook("doctor", "-p", *arguments, cwd=tmp_path)
    assert (status, words in output) == (2, True), output
    assert not list(tmp_path.rglob("*.json"))


def test_a_compiler_that_cannot_build_is_a_problem(tmp_path):
    (broken := tmp_path / "c++").write_text("#!/bin/sh\necho 'Python.h: No such file' >&2; exit 1")
    broken.chmod(0o755)
    found = findings.compiler(replace(Machine.detect(), cpp_compiler=str(broken)))
    assert (found.state, "Python.h" in found.text, "-dev" in found.fix) == ("problem", True, True)
    assert findings.compiler(Machine.detect()).state == "ok"


def test_too_little_space_comes_with_its_fix():
    full = Path("/proc")  # It has no free bytes.
    assert "--shm-size" in findings.shared_memory(full).fix
    assert (findings.scratch_space(full).state, "TMPDIR" in findings.scratch_space(full).fix) == (
        "problem",
        True,
    )


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), (1, 1), (3, 2), (8, 4)])
def test_it_uses_the_gpus_that_there_are(gpus, ranks):
    assert defaults(replace(Machine.detect(), gpus=gpus), [])["world_size"] == ranks
