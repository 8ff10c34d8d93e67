"""The shards add up to the whole suite, and only slow tests give way when time runs out."""

import subprocess
import sys
from pathlib import Path

import pytest

from selection import touches

SUITE = """
import pytest

def test_fast(): pass

@pytest.mark.slow
@pytest.mark.parametrize("number", range(5))
def test_slow(number): pass
"""


@pytest.fixture
def run(root, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text(f"[pytest]\nmarkers = slow\npythonpath = {root}/tests\n")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "selection"]

    def run(*options):
        done = subprocess.run([*command, "-rp", *options], cwd=tmp_path, capture_output=True)
        lines = (done.stdout + done.stderr).decode().splitlines()
        return [line.split("::")[1] for line in lines if line.startswith("PASSED")], lines

    return run


def test_each_test_is_in_exactly_one_shard(run):
    shards = [run(f"--shard={number}/3")[0] for number in (1, 2, 3)]
    assert sorted(name for shard in shards for name in shard) == sorted(run()[0])
    assert list(map(len, shards)) == [2, 2, 2]
    assert "from 1 to N" in " ".join(run("--shard=4/3")[1])


def test_what_is_left_out_for_lack_of_time_is_printed(run):
    passed, lines = run("--stop-at=0")
    assert passed == ["test_fast"] and "test_suite.py::test_slow[4]" in lines


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ("helpers/compile_cookbook/advise/source.py", True),
        ("tests/user_scripts.py", True),
        ("helpers/compile_cookbook/timing/link.py", False),
    ],
)
def test_which_tests_a_change_touches(changed, expected, root):
    assert touches(Path(changed), root / "tests/test_advise.py") is expected
