"""No file that existed before a check is changed by it, with an overlay mount or without."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from compile_cookbook import Result
from compile_cookbook.launch.processes import wait_until
from leftovers import assert_nothing_left, ranks_that_printed
from user_scripts import check, write

pytestmark = pytest.mark.slow

COMMAND = [Path(sys.executable).with_name("compile-cookbook"), "check", "--json", "/dev/stderr"]
# The kernel then refuses new namespaces to what runs inside this one, as Docker's profile does.
FORBID = 'for k in user mnt; do echo 0 > /proc/sys/user/max_${k}_namespaces; done; exec "$@"'
MACHINES = {
    "overlay": [],
    "python": ["unshare", "--user", "--map-root-user", "sh", "-ec", FORBID, "sh"],
}
WITHOUT_ROOT = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


@pytest.fixture(autouse=True)
def _namespaces():
    if subprocess.run([*WITHOUT_ROOT, "true"]).returncode:
        pytest.skip("this machine allows no user namespace")


def snapshot(*folders):
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_mode, path.is_file() and path.read_bytes())
        for folder in folders
        for path in folder.rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


def run(prefix, script, env, *args):
    command = [*prefix, *COMMAND, script, *args]
    done = subprocess.run(command, cwd=script.parent, env=env, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
    (file := Path(env["TMPDIR"], "result.json")).write_bytes(done.stderr)
    return Result.load(file)


@pytest.mark.parametrize(
    ("prefix", "protection"),
    [(WITHOUT_ROOT, "overlay"), (MACHINES["python"], "python")],
    ids=["overlay without root", "python"],
)
def test_a_script_resumes_beside_real_checkpoints(prefix, protection, root, tmp_path, marked_env):
    script = Path(shutil.copy(root / "tests/cases/resume_ckpt.py", tmp_path))
    shapes = {"a.weight": (32, 16), "a.bias": (32,), "b.weight": (4, 32), "b.bias": (4,)}
    for name in ("ckpt.pt", "step-000499.pt", "step-000500.pt"):
        weights = {key: torch.randn(shape) for key, shape in shapes.items()}
        torch.save({"model": weights, "step": 500}, tmp_path / name)
    before = snapshot(tmp_path)
    result = run(prefix, script, marked_env)
    assert (result.verdict, result.files.protection) == ("pass", protection)
    assert result.files.created == ["step-000501.pt", "step-000502.pt"]
    assert result.files.spared == ["ckpt.pt", "step-000499.pt", "step-000500.pt"]
    after = snapshot(tmp_path)
    assert {path: after[path] for path in before} == before
    assert sorted(path.name for path in after.keys() - before.keys()) == result.files.created
    assert torch.load(tmp_path / "step-000502.pt")["step"] == 502
    assert all(name in repr(result) for name in result.files.created + result.files.spared)
    assert_nothing_left(marked_env)


# Each line also asserts that the script sees what it would see in a plain launch.
EVERY_WRITE = """
    torch.manual_seed(0)
    import glob, io, pathlib, shutil, sqlite3, subprocess, tarfile, tempfile
    import safetensors.torch, torch.distributed.checkpoint as dcp
    os.chdir(sys.argv[1])
    read = lambda name: pathlib.Path(name).read_text()
    if rank == 0:
        open("append", "a").write("+")
        open("update", "r+").write("O")
        open("link", "w").write("through")
        os.truncate("truncate", 1)
        os.chmod("mode", 0o600), os.utime("mode", (0, 0))
        os.link("hard", "hard2"), open("hard2", "w").write("other")
        os.mkdir("fresh")
        os.rename("moved", "fresh/moved")
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write("atomic")
        os.replace(file.name, "replace")
        shutil.rmtree("last")
        assert not os.path.exists("last/inner/file") and "last" not in os.listdir()
        os.makedirs("next/inner"), open("next/inner/second", "w").write("2")
        os.rename("next", "last")
        os.rename("best", "older")
        os.remove("latest"), os.symlink("fresh", "latest")
        np.save("array.npy", np.ones(2))
        with sqlite3.connect("runs.db") as database:
            database.execute("create table runs (name)")
        tarfile.open("archive", "w").close()
        torch.save(torch.ones(2), "weights")
        safetensors.torch.save_file({"x": torch.ones(2)}, "tensors")
        safetensors.torch.save_file({"x": torch.ones(2)}, "fresh/tensors")
        shutil.copy2("mode", "fresh/dated")
        tempfile.mkdtemp()
        if sys.argv[2] == "overlay":
            subprocess.run("echo shell > shell; rm native", shell=True, check=True)
            io.FileIO("raw", "w").write(b"raw")
        else:
            try:
                io.FileIO("raw", "w").write(b"raw")
            except PermissionError:
                pass
    dist.barrier()
    dcp.save({"x": torch.ones(2)}, checkpoint_id="sharded")
    texts = [read(name) for name in ("append", "update", "target", "truncate", "replace")]
    assert texts == ["old+", "Old", "through", "o", "atomic"], texts
    assert [read("latest/moved"), read("older/file")] == ["old", "old"]
    assert glob.glob("last/*/*") == ["last/inner/second"]
    assert not glob.glob("best") + glob.glob("moved")
    assert torch.load("weights", mmap=True).sum() == np.load("array.npy").sum() == 2
    assert safetensors.torch.load_file("tensors")["x"].sum() == 2
"""
EXISTING = """append update target truncate mode hard moved replace last/inner/file best/file
array.npy archive weights tensors shell native raw sharded/.metadata sharded/__0_0.distcp"""


@pytest.mark.parametrize("machine", MACHINES)
def test_every_way_to_write_outside_the_working_directory(machine, tmp_path, marked_env):
    (code := tmp_path / "code").mkdir()
    for path in (tmp_path / "sa,v:ed" / name for name in EXISTING.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
    saved = tmp_path / "sa,v:ed"
    (saved / "runs.db").touch()
    (saved / "link").symlink_to("target")
    (saved / "latest").symlink_to("best")
    script, before = write(code, seed=EVERY_WRITE), snapshot(saved)
    result = run(MACHINES[machine], script, marked_env, saved, machine)
    assert (result.verdict, result.files.protection) == ("pass", machine)
    after = snapshot(saved)
    assert {path: after.get(path) for path in before} == before
    new = sorted(str(path.relative_to(saved)) for path in after.keys() - before.keys())
    assert new == [name.partition("sa,v:ed/")[2] for name in result.files.created]
    assert {"fresh/moved", "fresh/dated", "fresh/tensors"} < set(new)
    assert "last/inner/second" not in new, "It would be mixed with the checkpoint that it replaced."
    assert ("no overlay mount" in repr(result)) == (machine == "python")


@pytest.mark.parametrize(
    ("machine", "signum"),
    [("overlay", signal.SIGKILL), ("python", signal.SIGINT), ("python", signal.SIGKILL)],
)
def test_files_outlive_an_interrupted_check(machine, signum, tmp_path, marked_env):
    harm = (
        "if rank == 0:\n    torch.save(1, 'one'), os.remove('two')\nprint('done'), time.sleep(999)"
    )
    script = write(tmp_path, seed=harm)
    for name in ("one", "two"):
        (tmp_path / name).write_text("old")
    before = snapshot(tmp_path)
    with subprocess.Popen(
        [*MACHINES[machine], *COMMAND, script], cwd=tmp_path, env=marked_env
    ) as p:
        assert wait_until(lambda: ranks_that_printed("done", marked_env) == 2, 120)
        everyone = (machine, signum) == ("python", signal.SIGKILL)  # So nobody can undo anything.
        for process in [*psutil.Process(p.pid).children(recursive=True) * everyone, p]:
            os.kill(process.pid, signum)
    if not everyone:
        assert_nothing_left(marked_env)
    assert snapshot(tmp_path) == before


def test_a_cache_variable_does_not_expose_the_folder_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    (saved := tmp_path / "scratch" / "last.pt").write_text("old")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(saved.parent))
    result = check(write(tmp_path, seed=f"torch.manual_seed(0)\ntorch.save(1, '{saved}')"))
    assert (result.verdict, saved.read_text()) == ("pass", "old"), repr(result)


def test_a_script_may_refuse_a_folder_that_exists(tmp_path):
    script = write(tmp_path, seed="torch.manual_seed(0)\nos.mkdir(f'{__file__}.out{rank}')")
    result = check(script)
    assert result.verdict == "pass", repr(result)
    assert [name[-6:] for name in result.files.created] == [".out0/", ".out1/"]
