"""The referee is the process that tells each variant when to train.

The agent that started the referee stops any process that the referee leaves running.
"""

import math
import random
from functools import partial
from pathlib import Path

from ..core.formats.timings import OnLink, TimingData, Variant
from ..core.settings import Settings
from ..instrument.timer import WARM_UP_STEPS
from ..launch.client import Launcher
from ..launch.in_rank.main import report_status
from ..launch.task import Task
from .group import Group
from .link import Link

_MIN_TURN_SECONDS = (
    0.3  # A turn has enough steps for the baseline to take at least this many seconds.
)


def _start(
    variant: Variant,
    task: Task,
    launcher: Launcher,
    settings: Settings,
    threads: int,
    cache: Path | None,
) -> Group:
    """Start a variant's ranks, time their first step, and warm them up.

    If `cache` is given, the ranks are started twice. The first start fills the empty cache, and
    measures how long the first step takes without cached code.
    """
    directories = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache and cache / "triton"}
    environment = {name: str(path) for name, path in directories.items() if path}
    start = partial(
        Group,
        variant.name,
        task,
        launcher,
        ranks=settings.world_size,
        threads=threads,
        timeout=settings.timeout,
        variables=environment,
    )
    if cache:
        report_status(f"{variant.name}, with a cold cache")
        group = start()
        variant.cold_seconds = round(max(group.ask("time", 1)), 2)
        group.running.stop()
    report_status(f"{variant.name}, with a warm cache")
    group = start()
    variant.warm_seconds = round(max(group.ask("time", 1)), 2)
    group.ask("time", WARM_UP_STEPS)
    group.ask("peak")
    return group


def referee(
    timing: TimingData,
    tasks: list[Task],
    scratch: Path,
    settings: Settings,
    threads: int,
    cold: bool,
) -> TimingData:
    """Time each variant, and return `timing` filled in. `tasks` has one task for each variant."""
    link = Link(settings.link_mbit if settings.device == "cpu" else 0)
    # The launcher's agents are children of this process, so they share its network namespace.
    launcher = Launcher(
        use_gpus=settings.device == "cuda", new_interpreters=True, within=scratch
    ).__enter__()
    groups = []
    for number, (variant, task) in enumerate(zip(timing.variants, tasks, strict=True)):
        cache = scratch / f"cache-{number}" if cold and variant.graphs else None
        variant.links = [OnLink(name) for name in link.names]
        groups.append((variant, _start(variant, task, launcher, settings, threads, cache)))
    baseline = groups[0][1]
    steps = math.ceil(_MIN_TURN_SECONDS / max(baseline.ask("time", 1)))

    shuffler = random.Random(settings.seed)
    for number in range(1, settings.rounds + 1):
        report_status(f"round {number} of {settings.rounds}")
        for name in link.names:
            link.use(name)
            for variant, group in shuffler.sample(groups, len(groups)):
                variant.on(name).seconds.append(round(max(group.ask("time", steps)), 6))
    for variant, group in groups:
        variant.peak_bytes = max(group.ask("peak"))

    # Tracing comes last, because steps can stay slower after the profiler has run.
    report_status("tracing")
    for name in link.names:
        link.use(name)
        alone = [round(max(baseline.ask("all_reduce")), 6) for _ in range(3)]
        timing.all_reduce.append(OnLink(name, alone))
        for variant, group in groups:
            variant.on(name).trace = group.ask("trace")[0]
    if link.obstacle:
        timing.notes.append(f"The link is not shaped, because {link.obstacle}.")
    return timing
