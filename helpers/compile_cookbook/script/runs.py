"""The runs of one check: launching each, and reading back what its ranks recorded."""

import errno
import os
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..core.errors import NoRoom, UsageError
from ..core.orders import Order, Survey, Times
from ..core.recording import Event, Recording, RunSpec
from ..core.results import LAUNCHER_RANK, Failure, Files
from ..core.sightings import Audit, Compilation
from ..core.store import Part, Store
from ..launch.client import Launcher
from ..launch.failures import last_output
from ..launch.protocol import Outcome
from .attach.plan import Plan
from .failures import for_its_author
from .files.protection import Layer, Protection
from .launching import launch, stays_on_this_machine
from .request import ScriptRequest


class Runs:
    """Every run after `control()` follows that one. A run that was already made is not repeated."""

    def __init__(
        self,
        request: ScriptRequest,
        launcher: Launcher,
        cores: int,
        on_status: Callable[[str], None],
        survey: bool = False,
    ) -> None:
        self.asked = self.request = request  # A script that starts its own ranks becomes a command.
        self.logs: dict[str, str] = {}
        self.count = 0
        self.last_output: list[Failure] = []  # Of the first run's ranks that took no step.
        self._launcher, self._cores, self._on_status = launcher, cores, on_status
        self._control, self._world_size = RunSpec(""), 1
        self._made: dict[RunSpec, Recording] = {}
        self._protection = Protection(launcher.scratch, request.path)
        self._overlay = stays_on_this_machine(request)
        self._files = Files("python", [], [])
        self._kept: tuple[Layer, bool] | None = None  # And whether real gradients made its files.
        self._survey, self._controls = survey, dict[RunSpec, tuple[RunSpec, Recording]]()
        self._order: dict[str, Any] = {}  # What `try_order` changes in every compiled run.
        self._order_name = ""

    def control(self, **changes: Any) -> Recording:
        asked = replace(RunSpec("", audit=True, survey=self._survey), **changes)
        if asked not in self._controls:
            recording = self._new_control(asked)
            self._controls[asked] = self._control, recording
        self._control, recording = self._controls[asked]
        return recording

    def _new_control(self, asked: RunSpec) -> Recording:
        spec = self._named("without compile", asked)
        (recording, layer), self._control = self._record("without compile", spec), spec
        # Without root, an overlay cannot copy up a file that has another owner or group.
        refused = any(os.strerror(errno.EOVERFLOW) in f.story for f in recording.failures)
        if Event.STARTS_RANKS in recording.events and self.request.form != "command":
            self.request = self.request.as_command()
        elif Event.STARTS_RANKS in recording.events and not spec.grouped_only:
            asked = replace(asked, grouped_only=True)  # It took a step before it started them.
        elif layer.was_left() and self.request.runs_a_shell:
            raise UsageError(
                "The shell script starts processes on other nodes or through a daemon, where no "
                "overlay mount reaches, and without one its own rm or > would change your files. "
                "Give --command the line of it that launches the job."
            )
        elif self._overlay and (refused or layer.was_left()):
            self._overlay = False
        else:
            self._world_size, self._files = len(recording.ranks), Files(layer.protection(), [], [])
            return recording
        self.last_output = []
        return self._new_control(asked)

    def try_order(self, name: str, order: Order | None) -> None:
        """From now on, compile in this way, with a cache that starts empty. None is as written."""
        self._order, self._order_name = {"order": order, "cache": f"cache{self.count}"}, f"{name}, "
        self.logs = {}

    def timed(self, rounds: int, *, compiled: bool) -> Recording:
        spec = RunSpec("", compiled, grouped_only=self._control.grouped_only, timed_rounds=rounds)
        return self._record("timing", self._named("timing", replace(spec, **self._order)))[0]

    def as_written(self) -> Recording:
        return self.following("as written", compiled=True, until_settled=True)

    def following(self, label: str, **changes: Any) -> Recording:
        spec = replace(self._control, name=label, follow=self._control.name, follow_gradients=True)
        spec = replace(replace(spec, audit=False, survey=False), **changes)
        spec = replace(spec, **self._order) if spec.compiled else spec
        if spec not in self._made:
            self._made[spec], _ = self._record(label, self._named(label, spec))
        return self._made[spec]

    def keep_files(self, *, new_files: bool = True) -> Files:
        """Leave the new files of the run as written, and say how the others were protected."""
        if not self._kept:
            return self._files
        files = self._kept[0].keep(new_files=new_files and self._kept[1])
        return files if new_files else replace(files, dropped=[])

    def _named(self, label: str, spec: RunSpec) -> RunSpec:
        self.count += 1
        return replace(spec, name=f"run{self.count}-{label.replace(' ', '-')}")

    def _record(self, label: str, spec: RunSpec) -> tuple[Recording, Layer]:
        launcher, layer = self._launcher, self._protection.layer(spec.name)
        store, deadline = (
            Store(launcher.scratch, spec.name),
            time.time() + self.request.settings.timeout,
        )
        plan = Plan(self.request, spec, store, layer, launcher.new_directory().path, deadline)
        try:
            outcome = launch(
                plan,
                launcher,
                cores=self._cores,
                overlay=self._overlay,
                on_status=lambda status: self._on_status(f"{self._order_name}{label}: {status}"),
            )
        finally:
            layer.set_aside()
        _refuse_what_cannot_run(plan, outcome)
        self.logs |= {f"{spec.name}-rank{rank}": log for rank, log in enumerate(outcome.logs)}
        self.logs |= {f"{spec.name}-command": outcome.launcher_log} if outcome.launcher_log else {}
        if spec.until_settled and not self._kept:
            self._kept = layer, Event.SKETCHED not in store.events()
        else:
            layer.discard()
        return self._read(
            store, outcome, self._world_size if spec.follow else len(outcome.logs)
        ), layer

    def _read(self, store: Store, outcome: Outcome, world_size: int) -> Recording:
        ranks = range(max(1, world_size))
        logs = dict(enumerate(outcome.logs)) | {LAUNCHER_RANK: outcome.launcher_log}
        failures = [
            for_its_author(failure, logs[failure.rank], timed_out=outcome.timed_out)
            for failure in outcome.failures
        ]
        steps = range(1, 1 + sum(1 for _ in store.directory.glob("*.facts*")))
        recording = store.read([(steps, len(ranks))], failures, outcome.timed_out)
        stepped = failures or any(store.directory.glob("*.times0"))
        idle = [rank for rank in ranks if not (stepped or recording.ranks[rank].losses)]
        self.last_output = self.last_output or [
            Failure(rank, "ended before its first step", last_output(logs[rank]), "finished")
            for rank in (rank if logs.get(rank) or not logs[-1] else LAUNCHER_RANK for rank in idle)
            if rank in logs
        ]

        def latest(part: Part, default: Any) -> list[Any]:
            return [store.get(part, rank, steps) or default for rank in ranks]

        return replace(
            recording,
            events=store.events(),
            audits=latest("audit", Audit()),
            compilations=latest("compilation", Compilation()),
            probes=latest("probes", []),
            surveys=latest("survey", Survey()),
            times=[store.get("times", rank, [0]) or Times() for rank in ranks],
        )


def _refuse_what_cannot_run(plan: Plan, outcome: Outcome) -> None:
    if problem := plan.problem():
        raise UsageError(
            f"A Python process of the job could not be watched ({problem}). Install "
            f"compile-cookbook in the environment that the job runs in."
        )
    for failure in outcome.failures:
        if full := re.search(rf"\b{NoRoom.__name__}: (.*)", f"{failure.summary}\n{failure.story}"):
            said = full[1].replace("$TMPDIR/", f"{tempfile.gettempdir()}/")
            raise UsageError(
                f"{said} The check's scratch is in {tempfile.gettempdir()}. Point TMPDIR at a "
                f"folder on a larger disk."
            )
