"""Launching a script one way or another, and reading back what its ranks recorded."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.recording import Recording, RunSpec
from ..core.results import Failure
from ..core.store import Store
from ..launch.client import Launcher
from . import file_stores
from .rank import run_on_rank
from .request import ScriptRequest

# In a stack dump, which lists the innermost frame first.
_BELOW_THE_SCRIPT = re.compile(
    r'  File "compile_cookbook/launch/as_main\.py", line \d+ in .*(\n.+)*'
)
_OWN_FRAMES = re.compile(r'  File "compile_cookbook/[^\n]*\n(?:    [^\n]*\n)*')


def _without_own_frames(failure: Failure, log: str) -> Failure:
    """For a script that exits, such as from argparse, what it printed replaces the traceback."""
    if failure.exception == "ObserverError":
        return failure
    story = _OWN_FRAMES.sub("", _BELOW_THE_SCRIPT.sub("", failure.story) + "\n").strip()
    printed = log.rpartition("Traceback (most recent call last)")[0].partition("Traceback (")[0]
    if re.fullmatch(r"SystemExit: -?\d+", failure.summary) and printed.strip():
        lines = printed.strip().splitlines()[-15:]
        return replace(
            failure, summary=f"{failure.summary}, after: {lines[-1]}", story="\n".join(lines)
        )
    return replace(failure, story=story)


class Runs:
    """Every run after `control()` follows that one, and keeps its `dropout`."""

    def __init__(
        self,
        request: ScriptRequest,
        launcher: Launcher,
        cores: int,
        on_status: Callable[[str], None],
    ) -> None:
        self.logs: dict[str, str] = {}
        self._request, self._launcher, self._on_status = request, launcher, on_status
        self._specs: list[RunSpec] = []
        self._control = RunSpec("")
        # As under torchrun.
        asked = os.environ.get("OMP_NUM_THREADS", "")
        default = 1 if request.settings.world_size > 1 else cores
        self._threads = int(asked) if asked.isdecimal() and int(asked) else default

    def control(self, *, dropout: bool) -> Recording:
        recording = self._record("without compile", RunSpec("", dropout=dropout))
        self._control = self._specs[-1]
        return recording

    def following(self, label: str, **changes: Any) -> Recording:
        spec = replace(self._control, follow=self._control.name, follow_gradients=True)
        return self._record(label, replace(spec, **changes))

    def _record(self, label: str, spec: RunSpec) -> Recording:
        spec = replace(spec, name=f"run{len(self._specs) + 1}-{label.replace(' ', '-')}")
        self._specs.append(spec)
        settings, store = self._request.settings, Store(self._launcher.scratch, spec.name)
        try:
            outcome = self._launcher.run(
                partial(run_on_rank, self._request, spec, store),
                settings.world_size,
                timeout=settings.timeout,
                threads=self._threads,
                on_status=lambda status: self._on_status(f"{label}: {status}"),
                fixed_hashes="PYTHONHASHSEED" not in os.environ,
            )
        finally:
            file_stores.remove(store)
        self.logs |= {f"{spec.name}-rank{rank}": log for rank, log in enumerate(outcome.logs)}
        failures = [_without_own_frames(f, outcome.logs[f.rank]) for f in outcome.failures]
        steps = range(1, 1 + sum(1 for _ in store.directory.glob("*.step*")))
        return store.read([(steps, settings.world_size)], failures, outcome.timed_out)
