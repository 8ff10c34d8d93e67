"""The launcher and the sandbox that all runs of one `check` or `advise` share."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ..check.asking import CauseSearch, Check
from ..check.baselines.eager import EagerBaseline
from ..check.engine import run_check
from ..check.result import with_findings
from ..core.formats.results import Files, Network, Note, Remark
from ..core.recording import Conditions, Event
from ..core.spec import RankChange, RunSpec
from ..core.system.files import make_new_directory
from ..core.system.paths import portable
from ..instrument import changes
from ..judge.decide import Evidence
from ..launch.machine import Machine, versions
from ..report.progress import progress
from ..report.result import Result, new_result, with_notes
from ..sandbox.protection import open_sandbox
from ..sandbox.written import move_new_files
from . import how_far
from .journal import Journal
from .launching import launcher_for, sandbox_options
from .request import ScriptRequest
from .runs import ScriptRuns
from .surroundings import blame_surroundings


@dataclass(frozen=True)
class Session:
    request: ScriptRequest
    machine: Machine
    runs: ScriptRuns
    started: float

    def plan_check(
        self,
        *eager_changes: RankChange,
        cause_search: CauseSearch,
        goes_further: bool = False,
        patched_files: tuple[tuple[str, bytes], ...] = (),
    ) -> Check:
        """Decide which runs the check compares.

        This already makes the eager run, because only a run shows how the script must be started.
        """
        request, settings = self.request, self.request.settings
        size = None if request.form == "command" else settings.world_size
        eager = RunSpec("without compile", False, size, patched_files=patched_files)
        eager, notes = eager.changed(changes.Inspect(), *eager_changes), tuple[Remark, ...]()
        has_gpus = bool(self.machine.gpus)
        blame = partial(blame_surroundings, request, self.runs.sandbox, has_gpus)
        if goes_further and not request.quick:
            eager = eager.changed(changes.WatchTraining())
        if goes_further and not (request.quick or request.has_step_limit):
            eager, notes = how_far.allow(eager, request)
        eager = self.find_how_to_start(eager)
        if eager.get(changes.GoFurther):
            eager, notes = how_far.settle(eager, self.runs, blame)
        kept = tuple(change for change in eager.changes if not change.only_in_main_run)
        compiled = replace(eager, label="as written", compiled=True, follows=eager, changes=kept)
        compiled = compiled.changed(changes.FollowGradients(), changes.DrawLikeEager())
        return Check(
            self.runs,
            compiled if request.quick else compiled.changed(changes.RunUntilSettled()),
            eager,
            EagerBaseline(),
            settings.steps,
            settings.timeout,
            is_script=True,
            quick=request.quick,
            resume_arguments=request.resume,
            may_write_files=request.allow_writes,
            cause_search=cause_search,
            blame_surroundings=blame,
            notes=notes,
        )

    def find_how_to_start(self, spec: RunSpec) -> RunSpec:
        """Make the run, and adjust `spec` and repeat until the script is started correctly."""
        events = self.runs.get(spec).events
        if Event.SETS_VARIABLES in events:
            variables = tuple(sorted(self.runs.get(spec).late_variables.items()))
            adjusted = replace(spec, new_interpreters=True, variables=variables)
        elif Event.STARTS_RANKS in events and spec.world_size is not None:
            adjusted = replace(spec, world_size=None)
        # The script took an optimizer step of its own before it started its ranks.
        elif Event.STARTS_RANKS in events:
            adjusted = spec.changed(changes.OnlyProcessGroups())
        else:
            return spec
        return spec if adjusted == spec else self.find_how_to_start(adjusted)

    def judge(self, check: Check) -> Result:
        """Make the remaining runs of `check`, and return its result."""
        first_run, findings = len(self.runs), run_check(check)
        evidence, request = findings.compared.evidence, self.request
        notes = [Remark(Note.CUDA_EMULATED)] if request.emulates_cuda else []
        if check.eager.world_size is None and request.form != "command":
            request = request.as_command()
            notes.append(Remark(Note.OWN_RANKS))
        result = with_findings(with_notes(self._base_result(evidence), notes), findings)
        return replace(
            with_notes(result, _notes(evidence, check.steps)),
            command=request.launch_line,
            seconds=round(time.monotonic() - self.started, 1),
            logs=self.runs.logs(first_run),
        )

    def files(self, *, keep: bool = False) -> Files:
        """List what the compiled run wrote. With `keep`, move its new files under `--out`."""
        runs, out, kept_in = self.runs, self.request.out if keep else None, None
        written, sandbox = runs.written, runs.sandbox
        new = sorted(
            portable(str(path)) + ("/" if copy.is_dir() else "")
            for path, copy in written.new.items()
        )
        is_dropped = out and runs.wrote_from_substitute_gradients
        if out and new and not is_dropped:
            folder = make_new_directory(out / f"{runs.journal.stem}.files")
            move_new_files(written, sandbox.cwd, folder)
            kept_in = portable(str(folder))
        return Files(
            protection=sandbox.protection,
            created=[] if is_dropped else new,
            spared=sorted(portable(str(path)) for path in written.changed),
            dropped=new if is_dropped else [],
            kept_in=kept_in,
            refused=sandbox.in_any_run.refused,
        )

    def network(self) -> Network:
        return self.runs.sandbox.network()

    def _base_result(self, evidence: Evidence) -> Result:
        """Return a result that has the settings that the script used, but no verdict yet."""
        request, compiled, eager = self.request, evidence.compiled_run, evidence.eager_run
        # A compiled run that failed early says less about the script than the run before it.
        run = compiled if compiled.steps or not eager else eager
        facts, last = run.ranks[0], run.steps[-1][0].conditions if run.steps else Conditions()
        return new_result(
            request.settings,
            name=request.name,
            world_size=len(run.ranks),
            recipe="check",
            recommended=True,
            verdict="inconclusive",
            reason="",
            backend=", ".join(compiled.backends) or "unknown",
            optimize_ddp=True if facts.optimize_ddp is None else facts.optimize_ddp,
            device=last.device,
            dist_backend=facts.dist_backend,
            model=request.name,
            precision=(last.low_precision or "fp32") if last.backends else "unknown",
            steps=max(evidence.steps, default=0) or len(run.steps),
            batch_size=0,
            hardware=self.machine.describe(replace(request.settings, device=last.device), last.gpu),
            versions=versions(),
            arguments=request.argv[1:],
        )


@contextmanager
def open_session(request: ScriptRequest, command: str) -> Iterator[Session]:
    """Set up the launcher and the sandbox. `command` is the subcommand, which names the files."""
    started, machine = time.monotonic(), Machine.detect()
    machine.require_carry(1 if request.form == "command" else request.settings.world_size)
    launcher = launcher_for(request)
    journal = Journal(request.name, command, request.out)
    with (
        launcher,
        open_sandbox(sandbox_options(request), launcher.library, launcher.scratch) as sandbox,
        progress(request.name) as on_status,
    ):
        runs = ScriptRuns(request, launcher, sandbox, journal, machine.cores, on_status)
        yield Session(request, machine, runs, started)


def _notes(evidence: Evidence, asked: int) -> Iterator[Remark]:
    """Yield the notes on how the runs differed from a plain run of `asked` steps."""
    if not (any(evidence.steps) and evidence.eager_run):
        return
    compiled = evidence.compiled_run
    if (taken := len(evidence.eager_run.steps)) < asked:
        yield Remark(Note.ENDED_EARLY, steps=taken)
    if (watched := min(len(facts.losses) for facts in compiled.ranks)) > len(compiled.steps):
        yield Remark(Note.WATCHED_LONGER, steps=watched)
    if Event.EPOCH_SHORTENED in compiled.events:
        yield Remark(Note.EPOCHS_SHORTENED)
    if Event.PROJECTED in compiled.events:
        yield Remark(Note.PROJECTED)
    if Event.FALLBACK_RANDOM in compiled.events:
        yield Remark(Note.FALLBACK_RANDOM)
