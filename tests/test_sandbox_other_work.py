"""A job in the sandbox leaves the user's other processes, jobs and caches as they were."""

import subprocess
import sys

import pytest

from compile_cookbook import UsageError
from sandboxed import CONTAINED, build_program, needs_namespaces, sandbox_on, snapshot

pytestmark = needs_namespaces


@pytest.fixture(params=CONTAINED)
def machine(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def test_a_signal_reaches_only_the_jobs_own_processes(machine):
    with subprocess.Popen(["sleep", "60"]) as training, sandbox_on(machine) as run:
        done = run("bash", "-ec", f"kill -9 {training.pid}; sleep 60 & kill $!; wait $! || echo $?")
        survived = training.poll() is None
        training.kill()
    assert survived and done.output.endswith("143\n"), done.output


def test_a_program_that_acts_on_other_jobs_is_refused(machine, tmp_path):
    program = build_program(tmp_path, 'int puts(); int main() { puts("ran"); }', "-static")
    for name in ("scontrol", "docker"):
        (tmp_path / name).hardlink_to(program)
    with sandbox_on(machine) as run:
        assert run("sh", "-c", "./scontrol show hostnames").output == "ran\n"
        for line in ("scontrol requeue 1", "docker run image"):
            with pytest.raises(UsageError, match=f"calls {line.split()[0]}"):
                run("sh", "-c", f"./{line}")


@pytest.mark.parametrize("entries", [[], ["cache"]])
def test_a_cache_variable_does_not_expose_a_folder_for_data(
    machine, entries, tmp_path, monkeypatch
):
    (scratch := tmp_path / "scratch").mkdir()
    for name in entries:
        (scratch / name).mkdir()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(scratch))
    with sandbox_on(machine) as run:
        assert run("sh", "-ec", "touch scratch/last.pt $TRITON_CACHE_DIR/kernel").status == 0
    kept = [path.name for path in scratch.rglob("*") if path.is_file()]
    assert kept == ([] if entries else ["kernel"])


def test_a_files_mode_is_not_changed_through_its_descriptor(machine, tmp_path):
    (tmp_path / "data").write_text("kept")
    before = snapshot(tmp_path)
    change = "import os; os.chmod(f'/proc/self/fd/{os.open(\"data\", os.O_RDONLY)}', 0o600)"
    with sandbox_on(machine) as run:
        assert run(sys.executable, "-c", change).status == 0
    assert snapshot(tmp_path) == before


ENDS_DURING_A_BUILD = """
import os, sys
from pathlib import Path
from compile_cookbook.sandbox import adapters
layer = Path(os.environ["COMPILE_COOKBOOK_SANDBOX"])
adapters.install(layer, layer / "stop", copies_mapped_files=True)
from torch.utils.file_baton import FileBaton
assert FileBaton(sys.argv[1]).try_acquire()
os._exit(0)
"""


def test_a_build_that_is_cut_short_leaves_no_lock_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (build := tmp_path / "extensions/py311_cpu").mkdir(parents=True)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(build.parent))
    with sandbox_on("landlock") as run:
        done = run(sys.executable, "-c", ENDS_DURING_A_BUILD, build / "lock")
    assert done.status == 0 and list(build.iterdir()) == [], done.output
