"""The runs of one check: launching each, and reading back what its ranks recorded."""

import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..core import scratch
from ..core.errors import NoRoom, UsageError
from ..core.files import make_new_directory
from ..core.orders import Order, Survey, Times
from ..core.paths import portable
from ..core.recording import Event, Recording, RunSpec
from ..core.results import LAUNCHER_RANK, Failure, Files
from ..core.sightings import Audit, Compilation
from ..core.store import Part, Store
from ..launch.client import Launcher
from ..launch.failures import last_output
from ..launch.protocol import Outcome
from ..sandbox.protection import Ending, Sandbox
from ..sandbox.written import Written, move_new_files
from .attach.plan import Plan
from .failures import for_its_author
from .journal import Journal
from .launching import launch
from .request import ScriptRequest


class Runs:
    """Every run after `control()` follows that one. A run that was already made is not repeated."""

    def __init__(
        self,
        request: ScriptRequest,
        launcher: Launcher,
        sandbox: Sandbox,
        journal: Journal,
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
        self.sandbox, self.journal = sandbox, journal
        self._written, self._has_real_gradients = Written(), True  # By the first compiled run.
        self._has_written = False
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
        recording, self._control = self._record("without compile", spec), spec
        if Event.STARTS_RANKS in recording.events and self.request.form != "command":
            self.request = self.request.as_command()
        elif Event.STARTS_RANKS in recording.events and not spec.grouped_only:
            asked = replace(asked, grouped_only=True)  # It took a step before it started them.
        else:
            self._world_size = len(recording.ranks)
            return recording
        self.last_output = []
        return self._new_control(asked)

    def try_order(self, name: str, order: Order | None) -> None:
        """From now on, compile in this way, with a cache that starts empty. None is as written."""
        self._order, self._order_name = {"order": order, "cache": f"cache{self.count}"}, f"{name}, "
        self.logs = {}

    def timed(self, rounds: int, *, compiled: bool) -> Recording:
        spec = RunSpec("", compiled, grouped_only=self._control.grouped_only, timed_rounds=rounds)
        return self._record("timing", self._named("timing", replace(spec, **self._order)))

    def as_written(self) -> Recording:
        return self.following("as written", compiled=True, until_settled=True)

    def following(self, label: str, **changes: Any) -> Recording:
        spec = replace(self._control, name=label, follow=self._control.name, follow_gradients=True)
        spec = replace(replace(spec, audit=False, survey=False), **changes)
        spec = replace(spec, **self._order) if spec.compiled else spec
        if spec not in self._made:
            self._made[spec] = self._record(label, self._named(label, spec))
        return self._made[spec]

    def files(self, *, keep: bool) -> Files:
        """What the compiled run wrote. With `keep`, its new files are moved under `--out`."""
        written, out, kept_in = self._written, self.asked.out, None
        new = sorted(
            portable(str(path)) + "/" * copy.is_dir() for path, copy in written.new.items()
        )
        if keep and out and new and self._has_real_gradients:
            folder = make_new_directory(out / f"{self.journal.stem}.files")
            move_new_files(written, self.sandbox.cwd, folder)
            kept_in = portable(str(folder))
        is_dropped = keep and out and not self._has_real_gradients
        return Files(
            protection=self.sandbox.protection,
            created=[] if is_dropped else new,
            spared=sorted(portable(str(path)) for path in written.changed),
            dropped=new if is_dropped else [],
            kept_in=kept_in,
            refused=self.sandbox.in_any_run.refused,
        )

    def _named(self, label: str, spec: RunSpec) -> RunSpec:
        self.count += 1
        return replace(spec, name=f"run{self.count}-{label.replace(' ', '-')}")

    def _record(self, label: str, spec: RunSpec) -> Recording:
        plan, outcome, written = self._launch(label, spec)
        while written is None:  # The sandbox has changed, and the same run must be made again.
            plan.layer.discard()
            scratch.remove(plan.store.directory)
            plan, outcome, written = self._launch(f"{label}, again in another sandbox", spec)
        self.logs |= {f"{spec.name}-rank{rank}": log for rank, log in enumerate(outcome.logs)}
        self.logs |= {f"{spec.name}-command": outcome.launcher_log} if outcome.launcher_log else {}
        if spec.until_settled and not self._has_written:
            self._written, self._has_written = written, True
            self._has_real_gradients = Event.SKETCHED not in plan.store.events()
        else:
            plan.layer.discard()
        return self._read(
            plan.store, outcome, self._world_size if spec.follow else len(outcome.logs)
        )

    def _launch(self, label: str, spec: RunSpec) -> tuple[Plan, Outcome, Written | None]:
        launcher, directory = self._launcher, self._launcher.new_directory()
        layer = self.sandbox.new_layer(directory.path.name, directory.file("stop"))
        store = Store(launcher.scratch, spec.name)
        deadline = time.time() + self.request.settings.timeout
        plan = Plan(self.request, spec, store, layer, directory.path, deadline)

        def on_status(status: str) -> None:
            self._on_status(f"{self._order_name}{label}: {status}")
            self.journal.copy_logs()

        self.journal.start_run(self.count, f"{self._order_name}{label}", spec.name, directory)
        try:
            outcome = launch(plan, launcher, cores=self._cores, on_status=on_status)
        finally:
            self.journal.copy_logs(now=True)
        _refuse_what_cannot_run(plan, outcome)
        errors = (f"{failure.summary}\n{failure.story}" for failure in outcome.failures)
        ending = Ending(
            output="\n".join([*outcome.logs, outcome.launcher_log, *errors]),
            failed=bool(outcome.failures),
            timed_out=outcome.timed_out,
            started_ranks=bool(outcome.logs),
        )
        return plan, outcome, self.sandbox.review(layer, ending)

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
