"""Causes that need more than a script: a compile cache from an earlier launch, or a death."""

import subprocess
import sys
from pathlib import Path

import pytest

from sandboxed import needs_namespaces
from user_scripts import check, write

pytestmark = pytest.mark.slow

TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
IN_A_NAMESPACE = "from compile_cookbook.launch import network; import os, sys; "
IN_A_NAMESPACE += "network.isolate() or sys.exit('no network namespace'); "
IN_A_NAMESPACE += "os.execv(sys.argv[1], sys.argv[1:])"


@needs_namespaces
@pytest.mark.parametrize("dropout", [False, True], ids=["plain", "with dropout"])
def test_a_stale_entry_of_the_users_cache(dropout, root, tmp_path, monkeypatch):
    source = (root / "tests/cases/domain_adversary.py").read_text()
    source = source.replace(
        "adapt::", f"adapt{abs(hash(tmp_path)) + tmp_path.stat().st_mtime_ns}::"
    )
    script = tmp_path / "train.py"  # An operator of its own gives it a key that no entry has yet.
    script.write_text(
        source.replace(".tanh()", ".tanh() * F.dropout(x).mean()" if dropout else ".tanh()")
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    launch = [sys.executable, "-c", IN_A_NAMESPACE, *TORCHRUN, script]
    subprocess.run(launch, check=True, capture_output=True, timeout=300)
    result = check(script, ["--strength", "0.1"], find_cause=True)
    assert (result.verdict, result.cause.part) == ("mismatch", "the compile cache"), repr(result)
    assert "stale entry" in result.fix and result.cause.module == "body"
    assert check(script).verdict == "pass"


NOISE = "import threading\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()\n"
NOISE += "print('no data in ./train')\n"


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ("sys.exit()", "inconclusive"),
        ("sys.exit('giving up')", "error"),
        ("os._exit(3)", "error"),
        ("import ctypes; ctypes.string_at(0)", "error"),
    ],
)
def test_a_script_that_ends_early_shows_its_last_output(ending, verdict, tmp_path):
    result = check(write(tmp_path, seed=NOISE + ending))
    assert result.verdict == verdict and "no data in ./train" in repr(result), repr(result)
    assert "Extension modules" not in repr(result) and "threading.py" not in repr(result)


def test_unequal_weights_are_not_blamed_on_a_guess(tmp_path):
    wrap = "net.first.bias.data += random.SystemRandom().random()\nmodel = DDP(fast(net))"
    result = check(write(tmp_path, wrap=wrap))
    assert result.verdict == "inconclusive" and "had the same seed" in result.reason, repr(result)
