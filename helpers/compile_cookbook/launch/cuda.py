"""Finding out whether CUDA really starts.

torch counts GPUs through the driver's management library (NVML). That library also answers when the
driver is too old for this torch, or when the GPU is taken or unsupported.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

_PROBE_TIMEOUT_SECONDS = 120
_PROBE = """
import torch
assert (torch.ones(1, device="cuda") + 1).item() == 2
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(min(gpu.total_memory for gpu in gpus))
"""
# This is the oldest driver that each major version of CUDA runs on:
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
_MINIMUM_DRIVER = {"12": 525, "13": 580}


@dataclass(frozen=True)
class Probe:
    memory: int = 0  # The memory of the smallest GPU, in bytes.
    problem: str | None = None


def probe() -> Probe:
    """Run one kernel, in another process, so that this one holds no memory on the GPU."""
    return _probe(os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _probe(visible: str | None) -> Probe:
    """The argument is only the key of the cache. The probe reads CUDA_VISIBLE_DEVICES itself."""
    try:
        done = subprocess.run(
            [sys.executable, "-Pc", _PROBE],
            capture_output=True,
            text=True,
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Probe(problem=f"a first kernel did not finish in {_PROBE_TIMEOUT_SECONDS} s")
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
    """Return whether this process has initialised CUDA. If so, its forks cannot use CUDA."""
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
    """Return advice for a user whose machine has GPUs on which CUDA does not start."""
    import torch

    built, driver = torch.version.cuda, driver_version()
    if not built:
        return "This torch was built without CUDA. Install one that has it."
    minimum = _MINIMUM_DRIVER.get(built.partition(".")[0])
    if minimum and not (driver and int(driver.partition(".")[0]) >= minimum):
        return (
            f"This torch is built for CUDA {built}, which needs driver {minimum} or newer, and the "
            f"driver is {driver or 'unknown'}. Update it, or install a torch for an older CUDA."
        )
    return (
        "Make sure that CUDA_VISIBLE_DEVICES names GPUs that are free, and that this torch "
        "supports their architecture."
    )
