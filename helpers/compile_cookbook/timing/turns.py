"""This module runs on a timed rank, which trains only when the referee tells it to."""

import itertools
import json
import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.profiler import profile, record_function

from ..core.formats.timings import Span
from ..instrument.timer import StepTimer
from . import trace

Instruction = Literal["time", "trace", "all_reduce", "peak"]


def open_pipes(folder: Path, rank: int) -> list[Connection]:
    """Open the pipe for the referee's instructions to a rank, and the pipe for its answers.

    Both are opened for reading and writing, so opening does not wait for the other side.
    """
    paths = [folder / f"rank{rank}.{name}" for name in ("orders", "answers")]
    for path in paths:
        with suppress(FileExistsError):
            os.mkfifo(path)
    return [Connection(os.open(path, os.O_RDWR)) for path in paths]


class Turns:
    """This class gives a training loop endless batches, and times the loop between them.

    A step lasts from when the loop gets its first batch until it asks for that of the next step.
    """

    def __init__(
        self, folder: Path, rank: int, device: torch.device, steps: list[list[Any]]
    ) -> None:
        self._folder, self.device, self._data = folder, device, itertools.cycle(steps)
        self._instructions, self._answers = open_pipes(folder, rank)
        self._timer, self.gradient_bytes = StepTimer(), 0

    def _start_together(self) -> None:
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1, device=self.device))
        self._timer.start()

    def _time(self, steps: int) -> Generator[Any, None, float]:
        self._start_together()
        for _ in range(steps):
            yield from next(self._data)
        return self._timer.seconds() / steps

    def _trace(self) -> Generator[Any, None, list[Span]]:
        with profile() as profiler:
            yield from self._time(1)  # The profiler's first step is slow.
            self._start_together()
            with record_function(trace.STEP):
                yield from next(self._data)
                self._timer.seconds()  # This waits for the GPU.
        path = self._folder / f"trace-{os.getpid()}.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes())["traceEvents"]
        began = min(event["ts"] for event in events if event.get("name") == trace.STEP)
        return trace.spans([event for event in events if event.get("ts", 0) >= began])

    def _all_reduce(self) -> float:
        """Time one all-reduce that is as large as the model's gradients."""
        gradients = torch.zeros(self.gradient_bytes // 4, device=self.device)
        self._start_together()
        if dist.is_initialized():
            dist.all_reduce(gradients)
        return self._timer.seconds()

    def batches(self) -> Iterator[tuple[Any, Any]]:
        """Follow the referee's instructions for ever, and yield batches for each step."""
        while True:
            instruction, steps = self._instructions.recv()
            answer: object
            if instruction == "time":
                answer = yield from self._time(steps)
            elif instruction == "trace":
                answer = yield from self._trace()
            else:
                answer = (
                    self._all_reduce() if instruction == "all_reduce" else self._timer.peak_bytes()
                )
            self._answers.send(answer)
