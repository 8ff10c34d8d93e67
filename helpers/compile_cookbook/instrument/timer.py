"""The one timer for training steps, which both a page's timing and `advise` use."""

import time
from contextlib import suppress
from pathlib import Path

import torch

WARM_UP_STEPS = 3  # They follow the first step. DDP rebuilds its buckets in the second one.


class StepTimer:
    """It waits for the GPU whenever the process uses one, even if the weights are on the CPU."""

    def __init__(self) -> None:
        self._started = time.perf_counter()

    def start(self) -> None:
        self._started = self._now()

    def seconds(self) -> float:
        """The time since `start`."""
        return self._now() - self._started

    def peak_bytes(self) -> int:
        """Since the last call: what torch allocated on a GPU, or else the resident size."""
        if torch.cuda.is_initialized():
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            return peak
        status = Path("/proc/self/status").read_text()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def _now(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()
