"""A training loop with the recommended DDP recipe, and where measurements go."""

import json
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compile_cookbook import Job
from compile_cookbook.core.settings import Settings
from compile_cookbook.core.system.files import write_atomic
from compile_cookbook.launch.machine import Machine, versions
from compile_cookbook.report.result import Timing

RESULTS = Path(__file__).parents[1] / "results"


def compile_then_wrap(job: Job) -> nn.Module:
    return DistributedDataParallel(torch.compile(job.model(), backend=job.backend))


def train(job: Job, prepare: Callable[[Job], nn.Module] = compile_then_wrap) -> None:
    dist.init_process_group(job.dist_backend, timeout=job.timeout)
    model = prepare(job)
    optimizer = job.optimizer(model.parameters())
    for inputs, targets in job.batches():
        with job.autocast():
            loss = job.loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        job.record(model, loss)
        optimizer.zero_grad()
    dist.destroy_process_group()


def spread(values: list[float]) -> dict[str, float]:
    summary = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: round(value, 3) for name, value in summary.items()}


def publish(name: str, measured: dict[str, object]) -> None:
    """Print a CPU measurement and store it as results/benchmarks/NAME.json."""
    hardware = Machine.detect().describe(Settings(device="cpu"))
    text = json.dumps({"hardware": hardware, "versions": versions(), **measured}, indent=1)
    path = RESULTS / "benchmarks" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, f"{text}\n".encode())
    print(text)


def publish_timing(timing: Timing) -> None:
    (RESULTS / "timings").mkdir(exist_ok=True)
    write_atomic(
        RESULTS / "timings" / f"{timing.recipe}.{timing.name}.json", timing.to_json().encode()
    )
    print(repr(timing), flush=True)
