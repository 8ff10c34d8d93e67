"""Launching a script one way or another, and reading back what its ranks recorded."""

import errno
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.recording import Recording, RunSpec
from ..core.results import Failure, Files
from ..core.sightings import Audit, Compilation
from ..core.store import Part, Store
from ..launch.client import Launcher
from ..launch.failures import last_output
from ..launch.protocol import Outcome
from .failures import for_its_author
from .files.protection import Layer, Protection
from .rank import run_on_rank
from .request import ScriptRequest


class Runs:
    """Every run after `control()` follows that one. A run that was already made is not repeated."""

    def __init__(
        self,
        request: ScriptRequest,
        launcher: Launcher,
        cores: int,
        on_status: Callable[[str], None],
    ) -> None:
        self.logs: dict[str, str] = {}
        self.count = 0
        self.last_output: list[Failure] = []  # Of the first run's ranks that took no step.
        self._request, self._launcher, self._on_status = request, launcher, on_status
        self._control = RunSpec("")
        self._made: dict[RunSpec, Recording] = {}
        self._protection, self._overlay = Protection(launcher.scratch, request.path), True
        self._layers: list[Layer] = []
        self._kept: Layer | None = None
        # As under torchrun.
        asked = os.environ.get("OMP_NUM_THREADS", "")
        default = 1 if request.settings.world_size > 1 else cores
        self._threads = int(asked) if asked.isdecimal() and int(asked) else default

    def control(self, **changes: Any) -> Recording:
        spec = self._named("without compile", replace(RunSpec("", audit=True), **changes))
        recording, self._control = self._record("without compile", spec), spec
        # Without root, an overlay cannot copy up a file that has another owner or group.
        refused = any(os.strerror(errno.EOVERFLOW) in f.story for f in recording.failures)
        if refused and self._overlay:
            self._overlay = False
            return self.control(**changes)
        return recording

    def as_written(self) -> Recording:
        recording = self.following("as written", compiled=True, until_settled=True)
        self._kept = self._kept or self._layers[-1]
        return recording

    def following(self, label: str, **changes: Any) -> Recording:
        spec = replace(self._control, name=label, follow=self._control.name, follow_gradients=True)
        spec = replace(replace(spec, audit=False), **changes)
        if spec not in self._made:
            self._made[spec] = self._record(label, self._named(label, spec))
        return self._made[spec]

    def keep_files(self) -> Files:
        """Leave the new files of the run as written, and say how the others were protected."""
        if self._kept:
            return self._kept.keep()
        return Files(self._layers[-1].protection(), [], [])

    def _named(self, label: str, spec: RunSpec) -> RunSpec:
        self.count += 1
        return replace(spec, name=f"run{self.count}-{label.replace(' ', '-')}")

    def _record(self, label: str, spec: RunSpec) -> Recording:
        settings, store = self._request.settings, Store(self._launcher.scratch, spec.name)
        self._layers.append(layer := self._protection.layer(spec.name))
        try:
            outcome = self._launcher.run(
                partial(run_on_rank, self._request, spec, store, layer),
                settings.world_size,
                timeout=settings.timeout,
                threads=self._threads,
                on_status=lambda status: self._on_status(f"{label}: {status}"),
                fixed_hashes="PYTHONHASHSEED" not in os.environ,
                overlay=layer.overlay if self._overlay else None,
                peer_stacks=True,
            )
        finally:
            layer.set_aside()
        self.logs |= {f"{spec.name}-rank{rank}": log for rank, log in enumerate(outcome.logs)}
        return self._read(store, outcome)

    def _read(self, store: Store, outcome: Outcome) -> Recording:
        ranks, logs = range(self._request.settings.world_size), outcome.logs
        failures = [
            for_its_author(failure, logs[failure.rank], timed_out=outcome.timed_out)
            for failure in outcome.failures
        ]
        steps = range(1, 1 + sum(1 for _ in store.directory.glob("*.facts*")))
        recording = store.read([(steps, len(ranks))], failures, outcome.timed_out)
        self.last_output = self.last_output or [
            Failure(rank, "ended before its first step", last_output(logs[rank]), "finished")
            for rank in ranks
            if not (failures or recording.ranks[rank].losses)
        ]

        def latest(part: Part, default: Any) -> list[Any]:
            return [store.get(part, rank, steps) or default for rank in ranks]

        return replace(
            recording,
            events=store.events(),
            audits=latest("audit", Audit()),
            compilations=latest("compilation", Compilation()),
            probes=latest("probes", []),
        )
