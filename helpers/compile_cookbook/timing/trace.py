"""This module turns the profiler's events for one step into the spans of a timeline."""

import math
from collections.abc import Iterator
from typing import Any, get_args

from ..core.formats.timings import Lane, Span

STEP = "compile_cookbook.step"  # The caller wraps the step in a `record_function` with this name.
# Dynamo starts the id of a compiled-autograd frame with "!".
_BACKWARD = ("autograd::engine::evaluate_function", "Torch-Compiled Region: !")
# In a compiled graph, a CPU rank waits for a collective in this operator.
_WAIT = "_c10d_functional::wait_tensor"
_OPTIMIZER = "Optimizer.step#"
_GAP = 0.002  # Compute spans closer than this share of the step are drawn as one.

Event = dict[str, Any]


def _extent(events: list[Event], prefix: str | tuple[str, ...]) -> tuple[float, float]:
    """Return the first start and the last end of the events whose names start with `prefix`.

    Both are infinite if there is no such event.
    """
    found = [event for event in events if event["name"].startswith(prefix)]
    starts, ends = [e["ts"] for e in found], [e["ts"] + e["dur"] for e in found]
    return min(starts, default=math.inf), max(ends, default=math.inf)


def _between_waits(host: list[Event], start: float, end: float) -> Iterator[tuple[float, float]]:
    """Yield the parts of the interval in which the rank was not waiting for a collective."""
    waits = (event for event in host if event["name"] == _WAIT and start <= event["ts"] < end)
    for wait in sorted(waits, key=lambda event: event["ts"]):
        if wait["ts"] > start:
            yield start, wait["ts"]
        start = max(start, wait["ts"] + wait["dur"])
    yield start, end


def _work(events: list[Event]) -> Iterator[tuple[Lane, float, float]]:
    """Yield the lane, the start and the end of each piece of work in the step."""
    host = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    step, backward, optimizer = (_extent(host, name) for name in (STEP, _BACKWARD, _OPTIMIZER))
    for event in host:
        if event["name"].startswith("gloo:"):
            yield "collective", event["ts"], event["ts"] + event["dur"]
    if not (kernels := [event for event in events if event.get("cat") == "kernel"]):
        yield "forward", step[0], min(backward[0], step[1])
        yield from (("backward", *part) for part in _between_waits(host, *backward))
        yield "optimizer", *optimizer
        return
    # A GPU runs behind its host, so a kernel belongs to the phase in which it was launched.
    launches = (event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched = {event["args"].get("correlation"): event["ts"] for event in launches}
    for kernel in kernels:
        launch_time: float = launched.get(kernel["args"].get("correlation")) or kernel["ts"]
        lane: Lane = "forward" if launch_time < backward[0] else "backward"
        if "nccl" in kernel["name"].lower():
            lane = "collective"
        elif launch_time > backward[1]:
            lane = "optimizer"
        yield lane, kernel["ts"], kernel["ts"] + kernel["dur"]


def spans(trace_events: list[Event]) -> list[Span]:
    """Return the merged spans of each lane, in milliseconds from the start of the step.

    `trace_events` come from a Chrome trace, whose times are in microseconds.
    """
    events = [event for event in trace_events if event.get("ph") == "X"]
    origin, end = _extent(events, STEP)
    work = sorted((item for item in _work(events) if math.isfinite(item[2])), key=lambda i: i[1])
    found = []
    for lane in get_args(Lane):
        gap = 0.0 if lane == "collective" else _GAP * (end - origin)
        merged: list[list[float]] = []
        for _, start, stop in (item for item in work if item[0] == lane):
            if merged and start <= merged[-1][1] + gap:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        found += [Span(lane, *(round((t - origin) / 1e3, 2) for t in pair)) for pair in merged]
    return found
