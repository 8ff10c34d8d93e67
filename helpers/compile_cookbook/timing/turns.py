"""A timed rank: it runs the check's training function, and trains when the referee says so."""

import itertools
import json
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import profile, record_function

from .. import torch_private
from ..job import Job
from ..launch.worker import own_rank
from ..observe.store import Run
from ..plan import Plan
from ..seeding import seed_all
from . import trace
from .result import Span

CONNECTION = "COMPILE_COOKBOOK_REFEREE"  # The descriptor of this rank's line to the referee.

Order = Literal["time", "trace", "all_reduce", "peak"]


class _Unobserved:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.trained = 0  # Bytes.

    def watch(self, model: nn.Module) -> None:
        self.trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)

    def _ignore(self, *_: object) -> None:
        pass

    begin_training = record = record_gradients = record_checkpoint = _ignore


class _TimedJob(Job):
    """Its batches never run out. A step is whatever the loop does until it asks for the next."""

    def __init__(self, plan: Plan, rank: int, referee: Connection) -> None:
        self._unobserved, self._referee = _Unobserved(Run(plan.scratch, "timed")), referee
        super().__init__(plan, plan.stages[0], rank, plan.claim_device(), self._unobserved)
        self._data = itertools.cycle(
            [plan.micro_batches(s, plan.data_rank(rank), self.device) for s in self._stage.steps]
        )

    def _clock(self, *, together: bool = False) -> float:
        if together and dist.is_initialized():
            dist.all_reduce(torch.zeros(1, device=self.device))
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _time(self, steps: int) -> Generator[Any, None, float]:
        started = self._clock(together=True)
        for _ in range(steps):
            yield from next(self._data)
        return (self._clock() - started) / steps

    def _trace(self) -> Generator[Any, None, list[Span]]:
        with profile() as profiler:
            yield from self._time(1)  # The profiler's first step is slow.
            self._clock(together=True)
            with record_function(trace.STEP):
                yield from next(self._data)
                self._clock()
        path = self.scratch / f"trace-{os.getpid()}.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes())["traceEvents"]
        began = min(event["ts"] for event in events if event.get("name") == trace.STEP)
        return trace.spans([event for event in events if event.get("ts", 0) >= began])

    def _all_reduce(self) -> float:
        gradients = torch.zeros(self._unobserved.trained // 4, device=self.device)
        started = self._clock(together=True)
        if dist.is_initialized():
            dist.all_reduce(gradients)
        return self._clock() - started

    def _peak(self) -> int:
        """Bytes, since the last call."""
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            return peak
        status = Path("/proc/self/status").read_text()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def batches(self) -> Iterator[tuple[Any, Any]]:
        while True:
            order, steps = self._referee.recv()
            answer: object
            if order == "time":
                answer = yield from self._time(steps)
            elif order == "trace":
                answer = yield from self._trace()
            else:
                answer = self._all_reduce() if order == "all_reduce" else self._peak()
            self._referee.send(answer)


def take_turns(train: Callable[[Job], object], plan: Plan) -> None:
    rank, asked = own_rank(), plan.settings.optimize_ddp
    torch_private.configure_compiler(optimize_ddp=asked, fallback_random=False)
    job = _TimedJob(plan, rank, Connection(int(os.environ[CONNECTION])))
    seed_all(plan.settings.seed, "rank", plan.data_rank(rank))
    train(job)
    raise RuntimeError("A timed function must train for as long as job.batches() goes on.")
