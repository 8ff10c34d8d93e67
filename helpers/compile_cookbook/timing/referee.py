"""The process that gives the variants their turns. Its agent removes whatever it leaves running."""

import math
import random
from dataclasses import replace
from pathlib import Path

from ..launch.rank import report_status
from ..launch.task import Task
from ..settings import Settings
from .group import Group
from .link import Link
from .result import OnLink, Timing, Variant

_WARM_UP = 3  # Steps after the first. DDP rebuilds its buckets in the second.
_TURN = 0.3  # Seconds that the baseline's turn lasts at least.


def _start(
    variant: Variant,
    task: Task,
    scratch: Path,
    settings: Settings,
    threads: int,
    cache: Path | None,
) -> Group:
    """With an empty `cache`, the ranks are started twice: the first time only to fill it."""
    directories = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache and cache / "triton"}
    environment = {name: str(path) for name, path in directories.items() if path}
    arguments = variant.name, task, scratch, settings.world_size, threads, settings.timeout
    if cache:
        report_status(f"{variant.name}, with a cold cache")
        group = Group(*arguments, environment)
        variant.cold_seconds = round(max(group.ask("time", 1)), 2)
        group.stop()
    report_status(f"{variant.name}, with a warm cache")
    group = Group(*arguments, environment)
    variant.warm_seconds = round(max(group.ask("time", 1)), 2)
    group.ask("time", _WARM_UP)
    group.ask("peak")
    return group


def referee(
    timing: Timing, tasks: list[Task], scratch: Path, settings: Settings, threads: int, cold: bool
) -> Timing:
    """Fills in `timing`, whose variants `tasks` run."""
    link = Link(settings.link_mbit if settings.device == "cpu" else 0)
    entrants = []
    for number, (variant, task) in enumerate(zip(timing.variants, tasks, strict=True)):
        cache = scratch / f"cache-{number}" if cold and variant.graphs else None
        variant.links = [OnLink(name) for name in link.names]
        entrants.append((variant, _start(variant, task, scratch, settings, threads, cache)))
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
        return replace(timing, notes=[f"The link is not shaped, because {link.obstacle}."])
    return timing
