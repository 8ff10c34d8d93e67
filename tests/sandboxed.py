"""Running a program in the real sandbox without a check around it, and machines that allow less."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from compile_cookbook.core.system import scratch
from compile_cookbook.sandbox.protection import Ending, Options, library_for, open_sandbox

# The kernel then refuses new namespaces to what runs inside this one, as Docker's profile does.
_FORBID = 'for k in user mnt; do echo 0 > /proc/sys/user/max_${k}_namespaces; done; exec "$@"'
# A seccomp filter that answers landlock_create_ruleset with ENOSYS, as an older kernel does.
_HIDE_LANDLOCK = """
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert not prctl(38, 1, 0, 0, 0)
assert not prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)
os.execvp(sys.argv[1], sys.argv[1:])
"""
WITHOUT_ROOT = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]
WITHOUT_NAMESPACES = ["unshare", "--user", "--map-root-user", "sh", "-ec", _FORBID, "sh"]
WITHOUT_LANDLOCK = [sys.executable, "-c", _HIDE_LANDLOCK]
# What to put before a command, so that the check ends up with each kind of protection.
MACHINES = {
    "overlay": WITHOUT_ROOT,
    "landlock": WITHOUT_NAMESPACES,
    "none": [*WITHOUT_NAMESPACES, *WITHOUT_LANDLOCK],
}
CONTAINED = ["overlay", "landlock"]

needs_namespaces = pytest.mark.skipif(
    subprocess.run([*WITHOUT_ROOT, "true"], capture_output=True).returncode != 0,
    reason="this machine allows no user namespace",
)

_ENTER = """
import os, pickle, sys
layer = pickle.load(sys.stdin.buffer)
layer.enter()
os.chdir(layer.cwd)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def snapshot(*folders):
    """Everything that a user could notice about their files and folders."""
    found = {}
    for path in (path for folder in folders for path in [folder, *folder.rglob("*")]):
        status = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path] = status.st_mtime_ns, status.st_mode, status.st_nlink, content
    return found


@dataclass
class Run:
    status: int
    output: str
    written: object


@contextmanager
def sandbox_on(machine, *, allow_network=False):
    """Gives a function that makes one run in the working directory. It has the `sandbox` too."""
    options = Options(Path(sys.executable), False, False, allow_network)
    library, folder = library_for(options), scratch.make()

    def run(*command, **changes):
        name = f"run{len(list(folder.glob('files/*')))}"
        layer = replace(sandbox.new_layer(name, folder / "stop"), **changes)
        done = subprocess.run(
            [*MACHINES[machine], sys.executable, "-Pc", _ENTER, *map(str, command)],
            input=pickle.dumps(layer),
            env=os.environ | {"LD_PRELOAD": str(layer.library)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=300,
        )
        output = done.stdout.decode(errors="replace")
        ending = Ending(output, bool(done.returncode), timed_out=False, started_ranks=True)
        return Run(done.returncode, output, sandbox.review(layer, ending))

    try:
        with open_sandbox(options, library, folder) as sandbox:
            run.sandbox = sandbox
            yield run
    finally:
        scratch.remove_with_memory(folder)


def build_program(folder, source, *options):
    (folder / "program.c").write_text(source)
    command = ["cc", folder / "program.c", "-o", folder / "program", *options]
    subprocess.run(command, check=True)
    return folder / "program"
