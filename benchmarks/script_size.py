"""Time, peak memory and scratch of `check` as the model grows, beside a plain launch's memory."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from common import publish
from compile_cookbook.launch import network

BIN, HERE = Path(sys.executable).parent, Path(__file__).parent
DDP = [str(HERE.parent / "tests/cases/sized_ddp.py")]
JOBS = {
    "DDP, 10M": [*DDP, "--width", "1000", "--depth", "10"],
    "DDP, 100M": [*DDP, "--width", "2000", "--depth", "25"],
    "FSDP2, 1.0B": [str(HERE / "large_fsdp2_job.py"), "4096", "60"],  # It needs 18 GB.
}


def _memory(root: psutil.Process) -> int:
    """Resident, of every process. Shared libraries count once for each, on both sides."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def _disk(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


def measure(command: list[str]) -> dict[str, float]:
    """Sampled ten times a second, and the disk once a second."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TMPDIR": folder, "GLOO_SOCKET_IFNAME": "lo"}
        started, memory, disk = time.monotonic(), [0], [0]
        process = psutil.Popen(command, env=environment, stdout=sys.stderr)
        while process.poll() is None:
            memory.append(_memory(process))
            disk += [_disk(folder)] if len(memory) % 10 == 0 else []
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {
        "seconds": round(time.monotonic() - started),
        "peak_gb": round(max(memory) / 1e9, 2),
        "scratch_mb": round(max(disk) / 1e6, 1),
    }


def main() -> None:
    torchrun = [str(BIN / "torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    sizes = {}
    for name, job in JOBS.items():
        checked = measure([str(BIN / "compile-cookbook"), "check", *job])
        sizes[name] = {"check": checked, "plain_peak_gb": measure([*torchrun, *job])["peak_gb"]}
        publish("script_size", {"sizes": sizes})  # The largest may not fit this machine.


if __name__ == "__main__":
    if not network.isolate():  # torchrun's store listens on every interface.
        sys.exit("This needs a network namespace, and OMP_NUM_THREADS=1 to enter one.")
    main()
