"""A rank's clock and its peak memory."""

import time
from contextlib import suppress
from pathlib import Path

import torch


def clock(*, cuda: bool) -> float:
    """Seconds, once the device has done its work."""
    if cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes(*, cuda: bool) -> int:
    """Since the last call: what torch allocated on a GPU, or else the resident size."""
    if cuda:
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    status = Path("/proc/self/status").read_text()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
