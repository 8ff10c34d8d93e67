"""What a check needs from a machine, and the fix for each thing that is wrong."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...launch import cuda
from ...launch.environment import outer_job_variables
from ...launch.machine import Machine, cpp_compiler_name

_GIB = 2**30
_LEAST_SHARED_MEMORY = _GIB // 2  # Docker's default is 64 MiB.
_LEAST_SCRATCH, _AMPLE_SCRATCH = _GIB // 2, 40 * _GIB


@dataclass(frozen=True)
class Finding:
    topic: str
    state: Literal["ok", "warning", "problem"]  # A problem makes the command fail.
    text: str
    fix: str | None = None


def examine(machine: Machine) -> list[Finding]:
    return [
        *gpus(machine),
        compiler(machine),
        shared_memory(Path("/dev/shm")),
        scratch_space(Path(tempfile.gettempdir())),
        scheduler(),
    ]


def gpus(machine: Machine) -> list[Finding]:
    import torch

    version, built = cuda.driver_version(), torch.version.cuda
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    driver = Finding("Driver", "ok", f"NVIDIA {version}")
    if not version:
        fix = "If this machine has GPUs, install the NVIDIA driver, and give Docker --gpus all."
        driver = Finding("Driver", "warning", "nvidia-smi finds no NVIDIA driver", fix)
    if machine.gpus:
        each = f"{machine.gpu_memory / _GIB:.0f} GiB each"
        starts = Finding("CUDA", "ok", f"CUDA {built} starts; GPUs: {machine.gpus}, of {each}")
    elif machine.cuda_problem or (version and not built):
        why = machine.cuda_problem or "torch has no CUDA"
        starts = Finding("CUDA", "problem", f"CUDA does not start: {why}", cuda.fix())
    else:
        hidden = f"CUDA_VISIBLE_DEVICES is {visible!r}. Unset it, or name GPUs that exist."
        advice = None if visible is None else hidden
        starts = Finding("CUDA", "warning", "no GPU is visible, so ranks run on the CPU", advice)
    if built and machine.has_nccl:
        release = ".".join(map(str, torch.cuda.nccl.version()))
        unused = "" if machine.gpus else ", but with no GPU the ranks use gloo"
        nccl = Finding("NCCL", "ok", f"torch has NCCL {release}{unused}")
    else:
        fix = "For GPUs, install a Linux build of torch for CUDA."
        nccl = Finding("NCCL", "warning", "torch has no NCCL, so the ranks use gloo", fix)
    return [driver, starts, nccl]


def compiler(machine: Machine) -> Finding:
    """Check that the C++ compiler can build an extension.

    The test program includes Python.h, as Inductor's wrappers and Triton's launchers do.
    """

    topic, name = "C++ compiler", cpp_compiler_name()
    if not machine.cpp_compiler:
        fix = "Install g++ (apt install g++), or point CXX at another compiler."
        return Finding(topic, "problem", f"{name} was not found, and Inductor needs it", fix)
    include = f"-I{sysconfig.get_path('include')}"
    command = [machine.cpp_compiler, "-std=c++17", "-fopenmp", "-fsyntax-only", include, "-xc++"]
    program = "#include <Python.h>\n#include <omp.h>\n#include <optional>\n"
    try:
        subprocess.run(
            [*command, "-"], input=program, capture_output=True, text=True, timeout=60, check=True
        )
    except (subprocess.SubprocessError, OSError) as error:
        why = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[0]
        headers = f"python3.{sys.version_info.minor}-dev"
        fix = f"Install Python's headers (apt install {headers}), and a g++ with C++17 and OpenMP."
        return Finding(topic, "problem", f"{name} cannot build an extension: {why}", fix)
    return Finding(topic, "ok", f"{name} has C++17, OpenMP and Python's headers")


def shared_memory(path: Path) -> Finding:
    free = shutil.disk_usage(path).free if path.is_dir() else 0
    text = f"{free / 2**20:,.0f} MiB free"
    if free >= _LEAST_SHARED_MEMORY:
        return Finding("/dev/shm", "ok", text)
    fix = "Give Docker --shm-size=8g or --ipc=host, or a pod an emptyDir with medium: Memory there."
    return Finding("/dev/shm", "warning", f"{text}, and NCCL and data loaders use it", fix)


def scratch_space(path: Path) -> Finding:
    free = shutil.disk_usage(path).free
    text, fix = f"{free / _GIB:,.1f} GiB free in {path}", "Point TMPDIR at a larger disk."
    if free < _LEAST_SCRATCH:
        return Finding("Scratch", "problem", f"{text}, too little for the compile cache", fix)
    if free < _AMPLE_SCRATCH:
        return Finding("Scratch", "warning", f"{text}, too little for a 1B-parameter model", fix)
    return Finding("Scratch", "ok", text)


def scheduler() -> Finding:
    """Warn if this shell has the environment variables of a Slurm, MPI or similar job."""
    if not (names := outer_job_variables(os.environ)):
        return Finding("Scheduler", "ok", "no variable of Slurm, MPI or another launcher is set")
    shown = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")
    fix = (
        "The checks hide these from their ranks. Before you run a script by hand in this shell, "
        "unset them or use srun: Lightning and Accelerate take their rank from them."
    )
    return Finding("Scheduler", "warning", f"this shell is inside a scheduler's job: {shown}", fix)
