"""A script's ranks are forked from processes that import torch once, unless that would show."""

import re
import subprocess
import sys

import pytest

from compile_cookbook.launch.protocol import hash_seed
from user_scripts import check, write


def test_ranks_are_forked_and_differ_in_their_hashes(tmp_path):
    seed = "torch.manual_seed(0)\nprint('facts:', 'sympy' in loaded, hash('rank'))"
    script = write(tmp_path, seed=seed)
    script.write_text("import sys\nloaded = set(sys.modules)\n" + script.read_text())
    result = check(script)
    facts = [re.search("facts: (.*)", log)[1].split() for log in result.logs.values()]
    assert result.verdict == "pass" and [forked for forked, _ in facts] == ["True"] * 4
    assert facts[:2] == facts[2:] and facts[0] != facts[1]


def test_every_group_of_a_mesh_has_both_hash_seeds():
    for rank in range(16):
        assert all(hash_seed(rank) != hash_seed(rank ^ 1 << bit) for bit in range(4))


def test_a_forked_rank_sees_its_peers_files_and_can_start_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seed = """
        torch.manual_seed(0)
        __import__("multiprocessing").set_start_method("spawn")
        open(f"from{rank}", "w").write(str(rank))
        dist.barrier()
        assert open(f"from{1 - rank}").read() == str(1 - rank)
    """
    result = check(write(tmp_path, seed=seed))
    assert (result.verdict, result.files.created) == ("pass", ["from0", "from1"]), repr(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "name", "verdict"),
    [
        ("os", "TORCH_COMPILE_DISABLE", "not_compiled"),
        ("os, torch", "TORCH_COMPILE_DISABLE", "not_compiled"),
        ("os", "UNRELATED", "pass"),
    ],
)
def test_a_variable_that_the_script_sets_takes_effect(imports, name, verdict, tmp_path):
    script = write(tmp_path)
    script.write_text(f"import {imports}\nos.environ['{name}'] = '1'\n{script.read_text()}")
    assert check(script).verdict == verdict


DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""
ASKS = """
import ctypes, sys
from compile_cookbook.launch.cuda import has_started
before, driver = has_started(), ctypes.CDLL(sys.argv[1])
print(before, has_started(), driver.cuInit(0), has_started())
"""


def test_an_agent_notices_that_an_import_has_started_cuda(tmp_path):
    """The library here has only the two documented answers of the driver that the agent reads."""
    (tmp_path / "driver.c").write_text(DRIVER)
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.c", "-o", "driver.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    printed = subprocess.check_output([sys.executable, "-c", ASKS, tmp_path / "driver.so"])
    assert printed.split() == [b"False", b"False", b"0", b"True"]
