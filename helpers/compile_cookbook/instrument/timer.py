"""This timer measures training steps, both for a recipe's timings and for `advise`."""

import time
from contextlib import suppress
from pathlib import Path

import torch

# These steps come after the first step and are left out of the timings. DDP rebuilds its buckets in
# the second step.
WARM_UP_STEPS = 3


class StepTimer:
    """The timer synchronises CUDA if the process uses it, even if the weights are on the CPU."""

    def __init__(self) -> None:
        self._started = time.perf_counter()

    def start(self) -> None:
        self._started = self._now()

    def seconds(self) -> float:
        """Return the time since `start` was called."""
        return self._now() - self._started

    def peak_bytes(self) -> int:
        """Return the peak memory use since the last call.

        On a GPU this is the memory that torch allocated. Otherwise it is the resident set size.
        """
        if torch.cuda.is_initialized():
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            return peak
        status = Path("/proc/self/status").read_text()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # This resets the peak, VmHWM.
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def _now(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()
