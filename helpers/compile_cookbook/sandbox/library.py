"""Building the library in `native/`. It takes about a second, and is kept in a compile cache."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ..core.system.files import staged
from .caches import cache

_SOURCES = Path(__file__).with_name("native")
# programs.c needs -O2 for a tail call.
_OPTIONS = ["-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-ftls-model=initial-exec"]
_OPTIONS += ["-U_FORTIFY_SOURCE", "-ldl", "-lpthread"]
_CLUSTER_LAUNCHERS = ("srun", "mpirun", "mpiexec", "pdsh", "jsrun", "aprun")


class NoLibrary(Exception):
    """The library cannot be built or loaded on this machine. The message says why."""


def is_cluster(program: Path) -> bool:
    """Whether a job that starts with this program may have processes on other nodes."""
    return program.name in _CLUSTER_LAUNCHERS or any(map(shutil.which, _CLUSTER_LAUNCHERS))


def can_preload_from(folder: Path) -> bool:
    """LD_PRELOAD has no way to quote a space or a colon."""
    return not re.search("[ :]", str(folder)) and not os.statvfs(folder).f_flag & os.ST_NOEXEC


def _compile(target: Path) -> None:
    if not (compiler := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)):
        raise NoLibrary("no C compiler was found. Install gcc, which Inductor needs too")
    with staged(target) as draft:
        command = [compiler, *map(str, sorted(_SOURCES.glob("*.c"))), *_OPTIONS, "-o", str(draft)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise NoLibrary(f"{compiler} could not build the sandbox: {done.stderr[-500:].strip()}")
        os.replace(draft, target)


def build(*, on_cluster: bool) -> Path:
    """On a cluster the library goes under the home folder, which the nodes usually share.

    A node that does not share TMPDIR then still loads it, and so refuses to run the job.
    """
    if sys.platform != "linux":
        raise NoLibrary("the sandbox needs Linux")
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))
    machine = repr([_OPTIONS, platform.machine(), platform.libc_ver()]).encode()
    name = f"sandbox-{hashlib.sha256(sources + machine).hexdigest()[:16]}.so"
    variables = ["TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"]
    folders = [cache(variable) / "compile_cookbook" for variable in variables]
    for folder in reversed(folders) if on_cluster else folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if can_preload_from(folder):
                if not (folder / name).exists():
                    _compile(folder / name)
                return folder / name
    raise NoLibrary(
        f"its library cannot be loaded from {' or '.join(map(str, folders))}. Point "
        f"{variables[0]} at a writable folder that allows programs, with no space in its path"
    )
