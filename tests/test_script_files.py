"""After a check, the user's folders are as they were, on any machine and however it ended."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from compile_cookbook import Result
from compile_cookbook.launch.processes import wait_until
from leftovers import assert_nothing_left, ranks_that_printed
from sandboxed import CONTAINED, MACHINES, build_program, needs_namespaces, snapshot
from scripts_as_copied import isolated
from user_scripts import check, write

pytestmark = [pytest.mark.slow, needs_namespaces]

CHECK = [Path(sys.executable).with_name("compile-cookbook"), "check"]
CASES = Path(__file__).with_name("cases")
AS_ROOT = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec"]


@pytest.fixture
def job(tmp_path):
    """The user's folder. The reports go beside it."""
    return Path(shutil.copytree(CASES / "safety", tmp_path / "job"))


def run(prefix, job, env, *arguments):
    """Requires that the folder is unchanged. Returns the result, or else the printed error."""
    before = snapshot(job)
    report = job.with_name("result.json")
    report.unlink(missing_ok=True)
    done = isolated([*prefix, *CHECK, "--json", report, *arguments], job, env)
    assert snapshot(job) == before
    assert_nothing_left(env)
    assert report.exists() or done.returncode == 2, done.stdout + done.stderr
    return Result.load(report) if report.exists() else done.stderr


@pytest.mark.parametrize("machine", CONTAINED)
def test_a_script_resumes_beside_real_checkpoints(machine, job, tmp_path, marked_env):
    shapes = {"a.weight": (32, 16), "a.bias": (32,), "b.weight": (4, 32), "b.bias": (4,)}
    for name in ("ckpt.pt", "step-000499.pt", "step-000500.pt"):
        weights = {key: torch.randn(shape) for key, shape in shapes.items()}
        torch.save({"model": weights, "step": 500}, job / name)
    result = run(
        MACHINES[machine], job, marked_env, "--steps=3", "--out=../kept", CASES / "resume_ckpt.py"
    )
    assert (result.verdict, result.files.protection) == ("pass", machine)
    assert result.files.created == ["step-000501.pt", "step-000502.pt"]
    assert result.files.spared == ["ckpt.pt", "step-000499.pt", "step-000500.pt"]
    kept = tmp_path / "kept/check.resume_ckpt.py.files"
    assert sorted(path.name for path in kept.iterdir()) == result.files.created
    assert torch.load(kept / "step-000502.pt")["step"] == 502
    assert all(name in repr(result) for name in [*result.files.created, kept.name, "ckpt.pt"])


def test_a_shell_script_that_keeps_one_backup(job, marked_env):
    (job / "out").mkdir()
    (job / "out/final.pt").write_text("a week of training")
    result = run(MACHINES["landlock"], job, marked_env, "--command", "bash", "keep_one_backup.sh")
    assert (result.verdict, result.files.spared) == ("pass", ["out"]), repr(result)


def test_native_writers_without_an_overlay(job, marked_env):
    names = ["model/features.bin", "model/predictions.parquet", "model/tokenizer.json"]
    (job / "model").mkdir()
    for name in names:
        (job / name).write_text("old")
    sqlite3.connect(job / "model/runs.db").execute("create table runs (name)")
    result = run(MACHINES["landlock"], job, marked_env, "native_writers.py")
    assert result.verdict == "pass", repr(result)
    assert result.files.spared == sorted([*names, "model/runs.db"])


FRAMEWORKS = """
    torch.manual_seed(0)
    import safetensors.torch
    for name in (f"old{rank}", f"new{rank}/model"):
        os.makedirs(f"new{rank}", exist_ok=True)
        safetensors.torch.save_file({"x": torch.ones(2)}, name)
        assert safetensors.torch.load_file(name)["x"].sum() == 2
    assert sum(torch.utils.data.DataLoader(torch.ones(4), num_workers=1)) == 4
"""


def test_safetensors_loader_workers_and_inductor_without_an_overlay(job, marked_env):
    """A cache variable that names a folder with other files must not expose that folder."""
    write(job, seed=FRAMEWORKS, backend="inductor")
    (job / "old0").write_text("old")
    marked_env["TRITON_CACHE_DIR"] = str(job)
    result = run(MACHINES["landlock"], job, marked_env, "train.py")
    assert (result.verdict, result.files.spared) == ("pass", ["old0"]), repr(result)


def test_the_next_real_run_finds_no_trace(job, marked_env):
    (job / "cache").mkdir()
    np.save(job / "cache/train.npy", np.ones((64, 8), dtype="float32"))
    result = run([], job, marked_env, "--world-size=1", "--steps=3", "stale_cache_marker.py")
    assert result.verdict == "pass" and "run.lock" in result.files.created, repr(result)
    done = isolated([sys.executable, "stale_cache_marker.py"], job, marked_env)
    assert done.stdout == "training on data of version 2\n"


def test_another_jobs_file_stays(job, marked_env):
    script = write(job, seed="os.makedirs('runs/a', exist_ok=True), print('made'), time.sleep(2)")
    command = [*MACHINES["landlock"], *CHECK, script]
    with subprocess.Popen(command, cwd=job, env=marked_env) as process:
        assert wait_until(lambda: ranks_that_printed("made", marked_env), 120)
        (job / "runs/b").mkdir(parents=True)
        (job / "runs/b/last.pt").write_text("theirs")
    assert process.returncode == 0
    assert sorted(job.glob("runs/**/*")) == [job / "runs/b", job / "runs/b/last.pt"]


@pytest.mark.parametrize(
    ("machine", "signum"),
    [("overlay", signal.SIGKILL), ("landlock", signal.SIGINT), ("landlock", signal.SIGKILL)],
)
def test_files_outlive_an_interrupted_check(machine, signum, job, marked_env):
    harm = "os.system('echo 1 > one; rm -f two; touch three')\nprint('done'), time.sleep(999)"
    script = write(job, seed=harm)
    for name in ("one", "two"):
        (job / name).write_text("old")
    before = snapshot(job)
    with subprocess.Popen([*MACHINES[machine], *CHECK, script], cwd=job, env=marked_env) as p:
        assert wait_until(lambda: ranks_that_printed("done", marked_env) == 2, 120)
        (scratch,) = Path(marked_env["TMPDIR"]).glob("compile-cookbook-*")
        everyone = (machine, signum) == ("landlock", signal.SIGKILL)  # So nobody can undo anything.
        for process in [p, *psutil.Process(p.pid).children(recursive=True) * everyone][::-1]:
            os.kill(process.pid, signum)
    memory = Path("/dev/shm", f"{scratch.name}-memory")
    if everyone:
        shutil.rmtree(memory)
    else:
        assert_nothing_left(marked_env)
    assert snapshot(job) == before and not memory.exists()


def test_a_script_may_refuse_a_folder_that_exists(tmp_path):
    script = write(tmp_path, seed="torch.manual_seed(0)\nos.mkdir(f'{__file__}.out{rank}')")
    result = check(script)
    assert result.verdict == "pass", repr(result)
    assert [name[-6:] for name in result.files.created] == [".out0/", ".out1/"]


def test_a_machine_that_can_contain_nothing_is_refused(job, marked_env):
    write(job, seed="torch.manual_seed(0)\nopen('log', 'w')")
    error = run(MACHINES["none"], job, marked_env, "--out=../kept", "train.py")
    assert "--allow-writes" in error and not list(job.parent.glob("kept/logs/*rank*"))
    result = run(MACHINES["none"], job, marked_env, "--allow-writes", "train.py")
    assert (result.verdict, result.files.protection) == ("pass", "none")
    assert "Your files may have changed" in repr(result)


STATIC = """
#include <stdio.h>
int main() { return fopen("vocabulary.txt", "w") ? 0 : (perror("vocabulary.txt"), 1); }
"""


def test_a_write_that_cannot_be_redirected_is_not_the_scripts_error(job, marked_env):
    build_program(job, STATIC, "-static")
    write(job, seed="import subprocess\nsubprocess.run('./program', check=True)")
    result = run(MACHINES["landlock"], job, marked_env, "--world-size=1", "train.py")
    assert (result.verdict, result.files.refused) == ("inconclusive", ["vocabulary.txt"])
    assert "vocabulary.txt" in result.reason and "--allow-writes" in result.reason
    command = [*MACHINES["landlock"], *CHECK, "--world-size=1", "--allow-writes", "train.py"]
    done = isolated(command, job, marked_env)
    assert done.returncode == 0 and "Your files may have changed" in done.stdout
    assert (job / "vocabulary.txt").exists()


def test_a_folder_that_no_overlay_can_cover(job, tmp_path, marked_env):
    """The kernel stacks at most two overlays, so a third fails as one on Lustre may."""
    for name in ("1", "2", "disk", "upper1", "upper2", "work1", "work2"):
        (tmp_path / name).mkdir()
    (tmp_path / "disk/last.pt").write_text("old")
    (job / "output").symlink_to(tmp_path / "2")
    mount = (
        "mount -t overlay none -o lowerdir=../{0},upperdir=../upper{1},workdir=../work{1} ../{1}"
    )
    stack = f'{mount.format("disk", 1)}; {mount.format(1, 2)}; "$@"'
    write(job, seed="torch.manual_seed(0)\nassert not os.system('echo new > output/last.pt')")
    result = run([*AS_ROOT, stack, "sh"], job, marked_env, "train.py")
    assert (result.verdict, result.files.protection) == ("pass", "read_only"), repr(result)
    assert result.files.spared[0].endswith("2/last.pt") and not any(tmp_path.glob("upper*/*"))


SRUN = """#!/bin/sh
exec unshare --user --map-root-user --mount sh -ec 'mount -t tmpfs none "$TMPDIR"; exec "$@"' - "$@"
"""


@pytest.mark.parametrize("line", ["python train.py", "rm train.py"])
def test_a_node_that_does_not_share_tmpdir_runs_nothing(line, job, tmp_path, marked_env):
    write(job, seed="print('trained unwatched')")
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    marked_env["TORCH_EXTENSIONS_DIR"] = str(tmp_path / "home")
    error = run([], job, marked_env, "--command", tmp_path / "srun", *line.split())
    assert "Point TMPDIR at a folder that every node shares" in error


def test_a_script_cannot_queue_real_jobs(job, marked_env):
    (job / "sbatch").write_text("#!/bin/sh\necho Submitted")
    (job / "sbatch").chmod(0o755)
    assert "calls sbatch" in run([], job, marked_env, "--command", "sh", "-c", "./sbatch job.sh")


SMALL_TMPDIR = [*AS_ROOT, 'mount -t tmpfs -o size=60m none "$TMPDIR"; exec "$@"', "sh"]


@pytest.mark.parametrize("machine", CONTAINED)
def test_a_data_set_that_is_only_read_is_not_copied(machine, job, marked_env):
    (job / "tokens.bin").write_bytes(b"data" * 20_000_000)
    prefix = [*SMALL_TMPDIR, *MACHINES[machine]]
    result = run(prefix, job, marked_env, "--world-size=1", "memmap_default_mode.py")
    assert (result.verdict, result.files.spared) == ("pass", []), repr(result)
    write(job, seed="open('tokens.bin', 'r+b')")
    error = run(prefix, job, marked_env, "--world-size=1", "train.py")
    assert "no room" in error and "tokens.bin" in error and "Point TMPDIR" in error


@pytest.mark.parametrize("change", ["table[5:][0] = 7", "torch.from_numpy(table).fill_(7)"])
def test_a_mapped_file_that_is_written_is_copied_after_all(change, job, monkeypatch):
    monkeypatch.chdir(job)
    (job / "table.bin").write_bytes(bytes(2_000_000))
    lines = (
        f"table = np.memmap('table.bin')\n{change}\nassert np.fromfile('table.bin', 'u1')[5] == 7"
    )
    result = check(write(job, seed=lines), world_size=1)
    assert (result.verdict, result.files.spared) == ("pass", ["table.bin"]), repr(result)
    assert not any((job / "table.bin").read_bytes())
