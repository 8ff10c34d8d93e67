"""Whether CUDA really starts. torch counts GPUs through the driver's management library, which
also answers when the driver is too old for this torch, or the GPU is taken or unsupported."""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

_SECONDS = 120
_PROBE = """
import torch
assert (torch.ones(1, device="cuda") + 1).item() == 2
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(min(gpu.total_memory for gpu in gpus))
"""
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
_LEAST_DRIVER = {"12": 525, "13": 580}


@dataclass(frozen=True)
class Probe:
    memory: int = 0  # Of the smallest GPU, in bytes.
    problem: str | None = None


def probe() -> Probe:
    """Run one kernel, in another process, so that this one holds no memory on the GPU."""
    return _probe(os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _probe(visible: str | None) -> Probe:
    try:
        done = subprocess.run(
            [sys.executable, "-Pc", _PROBE], capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Probe(problem=f"a first kernel did not finish in {_SECONDS} s")
    if done.returncode == 0:
        return Probe(memory=int(done.stdout.split()[-1]))
    errors = [line for line in done.stderr.splitlines() if "Error: " in line]
    error = errors[-1] if errors else f"the process ended with status {done.returncode}"
    return Probe(problem=error.partition(". ")[0].rstrip("."))


@contextmanager
def not_started_by_imports() -> Iterator[None]:
    """Have `torch.cuda.is_available()` ask the driver's management library, which survives a fork.

    https://docs.pytorch.org/docs/stable/generated/torch.cuda.is_available.html
    """
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    before, os.environ[name] = os.environ.get(name), "1"
    yield
    if before is None:
        del os.environ[name]
    else:
        os.environ[name] = before


def has_started() -> bool:
    """Whether this process has initialised a GPU's driver. Its forks could then not use CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    # Until cuInit has succeeded, the driver answers with CUDA_ERROR_NOT_INITIALIZED.
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except subprocess.SubprocessError:
        return None
    return done.stdout.partition("\n")[0].strip() or None


def fix() -> str:
    """What to do when there are GPUs and CUDA does not start."""
    import torch

    built, driver = torch.version.cuda, driver_version()
    if not built:
        return "This torch was built without CUDA. Install one that has it."
    least = _LEAST_DRIVER.get(built.partition(".")[0])
    if least and not (driver and int(driver.partition(".")[0]) >= least):
        return (
            f"This torch is built for CUDA {built}, which needs driver {least} or newer, and the "
            f"driver is {driver or 'unknown'}. Update it, or install a torch for an older CUDA."
        )
    return (
        "Make sure that CUDA_VISIBLE_DEVICES names GPUs that are free, and that this torch "
        "supports their architecture."
    )
