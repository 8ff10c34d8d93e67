"""Launching the runs of a script, each in a sandbox of its own."""

import math
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..check.runs import Runs
from ..core.errors import NoRoom, UsageError
from ..core.formats.results import LAUNCHER_RANK, Failure
from ..core.recording import Event, Recording
from ..core.spec import RunSpec
from ..core.store import Store
from ..core.system import scratch
from ..launch.client import Launcher
from ..launch.protocol import Outcome
from ..launch.watch.failures import last_output
from ..sandbox.layer import Layer
from ..sandbox.protection import Ending, Sandbox
from ..sandbox.written import Written
from .failures import for_its_author
from .instructions import RunInstructions
from .journal import Journal
from .launching import launch
from .request import ScriptRequest


class OutOfTime(Exception):
    """The time that all runs together may take is over."""


class ScriptRuns(Runs):
    def __init__(
        self,
        request: ScriptRequest,
        launcher: Launcher,
        sandbox: Sandbox,
        journal: Journal,
        cores: int,
        on_status: Callable[[str], None],
    ) -> None:
        super().__init__(launcher.scratch)
        self._request, self._launcher = request, launcher
        self._cores, self._on_status = cores, on_status
        self.sandbox, self.journal = sandbox, journal
        # These two describe the files that the first compiled run wrote. The files of all other
        # runs are removed.
        self.written, self.wrote_from_substitute_gradients = Written(), False
        self._has_compiled_run = False
        # A run that is not over by this `time.monotonic()` is ended, and raises OutOfTime.
        self.deadline = math.inf
        self._kept_layers: dict[RunSpec, Layer] = {}

    def _launch(self, spec: RunSpec, store: Store, followed: Store | None) -> Recording:
        if spec.files_from:
            self.get(spec.files_from)
        started = time.monotonic()
        instructions, outcome, written = self._attempt(spec.label, spec, store, followed)
        while written is None:  # The sandbox has changed, and the same run must be made again.
            instructions.layer.discard()
            scratch.remove(store.directory)
            label = f"{spec.label}, again in another sandbox"
            instructions, outcome, written = self._attempt(label, spec, store, followed)
        written.changed -= {Path(file).resolve() for file, _ in spec.patched_files}
        if spec.compiled and not self._has_compiled_run:
            self.written, self._has_compiled_run = written, True
            self.wrote_from_substitute_gradients = Event.PROJECTED in store.events()
        elif spec.keeps_files:
            self._kept_layers[spec] = instructions.layer
        else:
            instructions.layer.discard()
        world_size = len(self.get(spec.follows).ranks if spec.follows else outcome.logs)
        recording = _read_recording(store, outcome, max(1, world_size))
        paths = frozenset(map(str, [*written.new, *written.changed]))
        return replace(recording, written=paths, seconds=time.monotonic() - started)

    def _attempt(
        self, label: str, spec: RunSpec, store: Store, followed: Store | None
    ) -> tuple[RunInstructions, Outcome, Written | None]:
        """Launch the run once. The last value is None if it must be repeated in another sandbox."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        launcher, directory = self._launcher, self._launcher.new_directory()
        layer = self.sandbox.new_layer(directory.path.name, directory.file("stop"))
        request = self._request.as_command() if spec.world_size is None else self._request
        if spec.files_from in self._kept_layers:
            layer.inherit(self._kept_layers.pop(spec.files_from))
        for file, content in spec.patched_files:
            layer.substitute(Path(file).resolve(), content)
        timeout = min(request.settings.timeout, spec.seconds or math.inf, left)
        settings, argv = (
            replace(request.settings, timeout=timeout),
            [*request.argv, *spec.arguments],
        )
        request, deadline = replace(request, settings=settings, argv=argv), time.time() + timeout
        instructions = RunInstructions(
            request,
            spec,
            store.directory,
            followed.directory if followed else None,
            layer,
            directory.path,
            deadline,
        )

        def on_status(status: str) -> None:
            self._on_status(f"{label}: {status}")
            self.journal.copy_logs()

        self.journal.start_run(len(self) + 1, label, store.name, directory)
        try:
            outcome = launch(instructions, launcher, cores=self._cores, on_status=on_status)
        finally:
            self.journal.copy_logs(now=True)
        if timeout == left and (outcome.timed_out or time.monotonic() > self.deadline):
            raise OutOfTime
        _refuse_what_cannot_run(instructions, outcome)
        errors = (f"{failure.summary}\n{failure.story}" for failure in outcome.failures)
        ending = Ending(
            output="\n".join([*outcome.logs, outcome.launcher_log, *errors]),
            failed=bool(outcome.failures),
            timed_out=outcome.timed_out,
            started_ranks=bool(outcome.logs),
        )
        return instructions, outcome, self.sandbox.review(layer, ending)


def _read_recording(store: Store, outcome: Outcome, world_size: int) -> Recording:
    """Read what the ranks recorded, and add their failures and logs to it."""
    logs = dict(enumerate(outcome.logs)) | {LAUNCHER_RANK: outcome.launcher_log}
    failures = [
        for_its_author(failure, logs[failure.rank], timed_out=outcome.timed_out)
        for failure in outcome.failures
    ]
    steps = range(1, 1 + sum(1 for _ in store.directory.glob("*.facts*")))
    recording = store.read([(steps, world_size)], failures, outcome.timed_out)
    idle = [] if failures else [r for r in range(world_size) if not recording.ranks[r].losses]
    # If a rank took no step and printed nothing, the command's output is shown instead.
    log_owners = (
        rank if logs.get(rank) or not outcome.launcher_log else LAUNCHER_RANK for rank in idle
    )
    ended_early = [
        Failure(rank, "ended before its first step", last_output(logs[rank]), "finished")
        for rank in log_owners
        if rank in logs
    ]
    logs_by_name = {f"{store.name}-rank{rank}": log for rank, log in enumerate(outcome.logs)}
    if outcome.launcher_log:
        logs_by_name[f"{store.name}-command"] = outcome.launcher_log
    return replace(recording, logs=logs_by_name, ended_early=ended_early)


def _refuse_what_cannot_run(instructions: RunInstructions, outcome: Outcome) -> None:
    """Raise UsageError if a process could not be watched, or if the run had no disk space left."""
    if problem := instructions.problem():
        raise UsageError(
            f"A Python process of the job could not be watched ({problem}). Install "
            f"compile-cookbook in the environment that the job runs in."
        )
    for failure in outcome.failures:
        if full := re.search(rf"\b{NoRoom.__name__}: (.*)", f"{failure.summary}\n{failure.story}"):
            message = full[1].replace("$TMPDIR/", f"{tempfile.gettempdir()}/")
            raise UsageError(
                f"{message} The check's scratch is in {tempfile.gettempdir()}. Point TMPDIR at a "
                f"folder on a larger disk."
            )
