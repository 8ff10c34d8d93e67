"""In the sandbox, a program sees what it would see in a plain launch, and changes nothing."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import random_file_operations
from compile_cookbook.sandbox.written import move_new_files
from sandboxed import CONTAINED, build_program, needs_namespaces, sandbox_on, snapshot

pytestmark = needs_namespaces


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (path := tmp_path / "job, with: odd\nname").mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture(params=CONTAINED)
def run(request, folder):
    with sandbox_on(request.param) as run:
        yield run
        assert run.sandbox.protection == request.param


def same_as_in_a_plain_launch(run, folder, *command):
    plain = shutil.copytree(folder, folder.with_name("plain"), symlinks=True)
    expected = subprocess.run(command, cwd=plain, capture_output=True, text=True, check=True)
    before = snapshot(folder)
    found = run(*command)
    assert found.output.splitlines() == expected.stdout.splitlines()
    assert found.status == 0 and snapshot(folder) == before
    return found


def test_random_operations(run, folder):
    names = [str(seed) for seed in range(int(os.environ.get("COOKBOOK_SEEDS", 100)))]
    for name in names:
        random_file_operations.fill(folder / name)
    same_as_in_a_plain_launch(run, folder, sys.executable, random_file_operations.__file__, *names)


SHELL = """
rm -rf out.prev; mv out out.prev; mkdir -p out/deep; echo new > out/deep/log
cp -a out.prev copy; cp -al out.prev linked; ln -sfn out.prev latest
sed -i s/old/edited/ config; touch -d 2001-02-03 config; chmod 640 config
tar czf pack.tgz out.prev; mkdir unpacked; tar xzf pack.tgz -C unpacked
sort config | tee -a sorted > /dev/null; mv "$(mktemp -p .)" temporary
printf '#!/bin/sh\\ncat "$(dirname "$0")/config"\\n' > tool; chmod +x tool; ./tool
mkfifo pipe; echo piped > pipe & cat pipe; rm pipe
(cd out/deep && cat ../../latest/final.pt && basename "$(pwd -P)")
env -i /bin/sh -c 'echo clean > environment'; LD_PRELOAD= sh -c 'echo replaced >> environment'
echo 'int main() { return 7; }' > main.c; cc main.c -o main; ./main || echo $?; rm main pack.tgz
stat -c '%a %y' config; echo out*/*; realpath --relative-to=. latest
find . -type f | sort | xargs tail
"""


def test_other_programs(run, folder):
    for name in ("out/final.pt", "out.prev/final.pt", "config"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"old {name}\n")
    found = same_as_in_a_plain_launch(run, folder, "bash", "-ec", SHELL)
    assert {folder / "config", folder / "out"} <= found.written.changed
    move_new_files(found.written, folder, kept := folder.with_name("kept"))
    assert (kept / "out/deep/log").read_text() == "new\n" and not (kept / "config").exists()


NATIVE = """
import ctypes, multiprocessing, os, socket, sqlite3, subprocess, tempfile
from multiprocessing import connection, shared_memory
import pyarrow as pa, pyarrow.parquet as pq, tokenizers

tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")
print(tokenizers.Tokenizer.from_file("tokenizer.json").get_vocab())
os.mkdir("new")
with open("new/table", "wb") as file:  # As the datasets package writes and reads its cache.
    pq.write_table(pa.table({"x": [1]}), file)
print(pq.read_table("new", memory_map=True).to_pydict())
with sqlite3.connect("file:runs.db?mode=rwc", uri=True) as database:
    database.execute("pragma journal_mode=wal")
    database.execute("insert into runs values ('new')")
print(sqlite3.connect("runs.db").execute("select * from runs").fetchall())
os.fchmod(os.open("read_only", os.O_RDONLY), 0o600), os.utime(os.open("read_only", os.O_RDONLY))
print(oct(os.stat("read_only").st_mode))
os.link("read_only", "second name"), open("second name", "a").write("more")
subprocess.run("cc -shared -xc - -o new/a.so", shell=True, input=b"int f() { return 3; }")
print(ctypes.CDLL("new/a.so").f(), tempfile.TemporaryFile().write(b"x"))
with multiprocessing.Pool(1) as pool, multiprocessing.Manager() as manager:
    print(pool.map(abs, [-1]), list(manager.list("ab")))
with connection.Listener() as listener, connection.Client(listener.address) as client:
    listener.accept().send("through a socket"), print(client.recv())
memory = shared_memory.SharedMemory(create=True, size=8)
print(os.path.exists(f"/dev/shm/{memory.name}"), memory.unlink())
"""


def test_native_code(run, folder):
    for name in ("tokenizer.json", "read_only"):
        (folder / name).write_text("old")
    create = "import sqlite3; sqlite3.connect('runs.db').execute('create table runs (name)')"
    subprocess.run([sys.executable, "-c", create], check=True)
    same_as_in_a_plain_launch(run, folder, sys.executable, "-c", NATIVE)


def test_a_data_set_in_shared_memory(run):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        (data := Path(name, "data")).write_text("old")
        before = snapshot(data.parent)
        found = run("sh", "-ec", f"cd {name}; echo new >> data; cp data copy; rm data; cat *")
        assert (found.output, found.written.changed) == ("oldnew\n", {data})
        assert snapshot(data.parent) == before


def test_each_run_starts_from_the_users_files(run, folder):
    for _ in range(2):
        assert run("sh", "-ec", "ls; mkdir lock; echo done > marker").output == ""


STATIC = """
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utime.h>
int main(int count, char **names) {
  int done = !truncate(names[1], 0) + !chmod(names[1], 0) + !utime(names[1], 0);
  done += (open(names[1], O_WRONLY) >= 0) + !rename(names[1], "moved") + !unlink(names[1]);
  if (open(names[2], O_WRONLY | O_CREAT, 0644) < 0) return perror(names[2]), 100 + done;
}
"""


def test_the_kernel_refuses_a_program_that_bypasses_the_library(folder, tmp_path):
    program = build_program(tmp_path, STATIC, "-static")
    (folder / "weights.pt").write_text("old")
    before = snapshot(folder)
    with sandbox_on("landlock") as run:
        assert run(program, "weights.pt", "metrics.csv").status == 100
        run("sh", "-c", f"mkdir fresh; echo > fresh/x; {program} weights.pt fresh/metrics.csv")
        assert run.sandbox.in_failed_runs.refused == ["metrics.csv", "fresh/metrics.csv"]
    with sandbox_on("overlay") as run:
        assert run(program, "weights.pt", "metrics.csv").status == 0
    assert snapshot(folder) == before


@pytest.mark.parametrize("machine", CONTAINED)
def test_nor_can_it_change_shared_memory(machine, folder, tmp_path):
    program = build_program(tmp_path, STATIC, "-static")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name, sandbox_on(machine) as run:
        Path(name, "data").write_text("old")
        before = snapshot(Path(name))
        assert run(program, f"{name}/data", f"{name}/new").status == 100
        assert snapshot(Path(name)) == before


def test_a_refusal_that_a_plain_launch_would_get_is_not_blamed_on_the_sandbox(run, folder):
    (folder / "job.sh").write_text("true")
    assert "Permission denied" in run("sh", "-c", "./job.sh").output
    assert run("sh", "-c", "echo 'login: permission denied for user ada'; exit 1").status == 1
    assert run.sandbox.in_any_run.refused == []


def test_a_library_still_finds_its_neighbours(run, folder, tmp_path):
    """dlopen searches the RPATH of its caller, which must not appear to be our library."""
    source = b"int f() { return 3; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libnear.so"], input=source)
    loads = '#include <dlfcn.h>\nint main() { return !dlopen("libnear.so", RTLD_NOW); }'
    assert run(build_program(tmp_path, loads, "-Wl,-rpath,$ORIGIN", "-ldl")).status == 0
