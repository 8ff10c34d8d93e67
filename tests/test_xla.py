"""The XLA page can fail. `scripts/xla test` runs this, in the environment that has torch-xla."""

import importlib.util

import pytest

from pages import first_check
from scripts_as_copied import command_of, isolated, launch
from snippets import example
from test_snippets import with_the_snippet_pasted

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch_xla"), reason="torch-xla is absent: run scripts/xla test"
)


def test_the_script_trains_as_copied(tmp_path, marked_env):
    assert "step 9: loss" in launch("xla", tmp_path, marked_env)


def test_the_pasted_snippet_trains(tmp_path, marked_env):
    (tmp_path / example("xla").name).write_text(with_the_snippet_pasted("xla"))
    done = isolated(["bash", "-c", command_of("xla")], tmp_path, marked_env)
    assert done.returncode == 0 and "step 9: loss" in done.stdout, done.stdout + done.stderr


def test_a_gradient_that_is_averaged_twice(tmp_path):
    divided = ("loss.backward()", "(loss / job.world_size).backward()")
    result = first_check("xla", tmp_path, [divided])
    assert (result.verdict, result.culprit.kind) == ("mismatch", "gradient"), repr(result)
    assert result.culprit.scale == pytest.approx(0.5)


def test_a_step_that_runs_operation_by_operation_is_not_compiled(tmp_path):
    compiling = "step = torch_xla.compile(train_step, full_graph=True)"
    eager = "step = train_step; torch_xla.experimental.eager_mode(True)"
    unsharded = [("torch_xla.runtime.use_spmd()", "pass"), ("xs.mark_sharding(", "(")]
    result = first_check("xla", tmp_path, [(compiling, eager), *unsharded], world_size=1)
    assert result.verdict == "not_compiled", repr(result)
