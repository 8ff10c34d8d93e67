"""The process that gives the variants their turns. Its agent removes whatever it leaves running."""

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

_TURN = 0.3  # Seconds that the baseline's turn lasts at least.


def _start(
    variant: Variant,
    task: Task,
    launcher: Launcher,
    settings: Settings,
    threads: int,
    cache: Path | None,
) -> Group:
    """With an empty `cache`, the ranks are started twice: the first time only to fill it."""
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
    """Fills in `timing`, whose variants `tasks` run."""
    link = Link(settings.link_mbit if settings.device == "cpu" else 0)
    # Its agents are this process's children, and share its network namespace.
    launcher = Launcher(
        use_gpus=settings.device == "cuda", new_interpreters=True, within=scratch
    ).__enter__()
    entrants = []
    for number, (variant, task) in enumerate(zip(timing.variants, tasks, strict=True)):
        cache = scratch / f"cache-{number}" if cold and variant.graphs else None
        variant.links = [OnLink(name) for name in link.names]
        entrants.append((variant, _start(variant, task, launcher, settings, threads, cache)))
    baseline = entrants[0][1]
    steps = math.ceil(_TURN / max(baseline.ask("time", 1)))

    shuffler = random.Random(settings.seed)
    for number in range(1, settings.rounds + 1):
        report_status(f"round {number} of {settings.rounds}")
        for name in link.names:
            link.use(name)
            for variant, group in shuffler.sample(entrants, len(entrants)):
                variant.on(name).seconds.append(round(max(group.ask("time", steps)), 6))
    for variant, group in entrants:
        variant.peak_bytes = max(group.ask("peak"))

    report_status("tracing")  # Last, since a profiler that has run can slow later steps.
    for name in link.names:
        link.use(name)
        alone = [round(max(baseline.ask("all_reduce")), 6) for _ in range(3)]
        timing.all_reduce.append(OnLink(name, alone))
        for variant, group in entrants:
            variant.on(name).trace = group.ask("trace")[0]
    if link.obstacle:
        timing.notes.append(f"The link is not shaped, because {link.obstacle}.")
    return timing
