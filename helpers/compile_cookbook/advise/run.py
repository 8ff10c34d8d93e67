"""This module makes the runs that `advise` needs, and builds the advice from their results."""

import shutil
import time
from dataclasses import replace

from ..check.asking import CauseSearch, Check
from ..core.errors import UsageError
from ..core.formats.advice import LEAST_ROUNDS, Row, choose
from ..core.placements import Placement, Times
from ..core.recording import Recording
from ..core.spec import RunSpec
from ..instrument.changes import OnlyProcessGroups
from ..instrument.timer import WARM_UP_STEPS
from ..launch.machine import cpp_compiler_name
from ..report.advice import Advice
from ..report.result import Result, save_with_page
from ..script.request import ScriptRequest
from ..script.session import Session, open_session
from .changes import CompileAt, FindCompileSites, OwnCache, TimeSteps
from .patch import patch
from .placements import candidates

# Each placement is timed for about this long, within these limits on the number of rounds.
_TIMING_SECONDS = 10
_MIN_ROUNDS, _MAX_ROUNDS = 10, 100


def _with_times(row: Row, run: Recording) -> Row:
    """Add a timed run's measurements to `row`. Each step gets the time of its slowest rank."""
    ranks: list[Times] = run.times
    if run.failures or not all(times.first_step for times in ranks):
        why = run.failures[0].summary.partition("\n")[0] if run.failures else "it took no step"
        warning = f"The timed run, which is longer, failed. Compile may not be the cause: {why}"
        return replace(row, not_timed=f"its run stopped: {why}", warnings=[*row.warnings, warning])
    compiled, eager = (
        list(map(max, zip(*(getattr(times, side) for times in ranks), strict=False)))
        for side in ("compiled", "eager")
    )
    rounds = min(len(compiled), len(eager))
    short = f"the script ends before {1 + WARM_UP_STEPS + 2 * LEAST_ROUNDS} optimizer steps"
    return replace(
        row,
        first_step=max(times.first_step for times in ranks),
        seconds=compiled[:rounds],
        eager_seconds=eager[:rounds],
        peak_bytes=max(times.peak_bytes for times in ranks) or None,
        not_timed=short if row.verdict and rounds < LEAST_ROUNDS else "",
    )


def _rounds(eager: Recording) -> int:
    """Return how many pairs of steps fit into the time that each placement is given."""
    step = max((min(times.warm_up) for times in eager.times if times.warm_up), default=1.0)
    return max(_MIN_ROUNDS, min(_MAX_ROUNDS, int(_TIMING_SECONDS / 2 / step)))


def _timed(check: Check, spec: RunSpec, rounds: int) -> Recording:
    """Run `spec` with timing turned on, and without the changes that only a check needs."""
    kept = (
        one for one in spec.changes if isinstance(one, CompileAt | OwnCache | OnlyProcessGroups)
    )
    bare = replace(spec, label=f"{spec.label}, timed", follows=None, changes=())
    return check.runs.get(bare.changed(*kept, TimeSteps(rounds)))


def _try_placement(
    session: Session, check: Check, placement: Placement | None, number: int, rounds: int
) -> tuple[Row, Result]:
    """Time and check one placement. None stands for the script as it is written.

    The timed run comes first, so that it measures compilation with an empty cache. The check then
    reuses that cache.
    """
    name = placement.name if placement else "as written"
    spec = replace(check.compiled, label=name).changed(OwnCache(number))
    check = check.with_compiled(spec.changed(CompileAt(placement)) if placement else spec)
    timed = _timed(check, check.compiled, rounds) if rounds else None
    result = replace(session.judge(check), recipe="advise")
    row = Row(name, result.verdict, result.reason, [found.message for found in result.warnings])
    if result.verdict == "pass":
        row.prefixed_keys = any("OptimizedModule" in facts.nesting for facts in result.ranks)
        row = _with_times(row, timed) if timed else row
    row.patch, row.places = patch(placement) if placement else ("", [])
    return row, replace(result, name=f"{result.name}, {name}")


def advise(request: ScriptRequest) -> Advice | Result:
    """Return the advice, or the result of a check if the script fails even in eager mode."""
    found = _try_each_placement(request)
    if request.out and isinstance(found, Advice):
        found.save(request.out)
    elif request.out and isinstance(found, Result):
        save_with_page(found, request.out)
    return found


def _try_each_placement(request: ScriptRequest) -> Advice | Result:
    started, backend = time.monotonic(), request.settings.backend
    if backend == "inductor" and not shutil.which(cpp_compiler_name()):
        raise UsageError("Inductor needs a C++ compiler. Install g++, or use --backend aot_eager.")
    with open_session(request, "advise") as session:
        check = session.plan_check(FindCompileSites(), cause_search=CauseSearch.KNOWN_FAULTS)
        eager_run = check.runs.get(check.eager)
        if eager_run.failures or not eager_run.steps:
            return replace(session.judge(check), files=session.files(), network=session.network())
        compile_sites, stack = eager_run.compile_sites[0], eager_run.compilations[0].stack
        placements: list[Placement | None] = [*candidates(stack, eager_run.compile_sites, backend)]
        if compile_sites.own_compiles:
            placements.insert(0, None)  # The script is also tried as it is written.
        if not placements:
            raise UsageError(
                "There is no place for compile: no variable of the script holds the model where "
                "its optimizer or its DDP wrapper is made. Give the model a name before that line."
            )
        eager, rounds = Row("eager", prefixed_keys=False), 0
        if not request.emulates_cuda:
            run = _timed(check, check.eager, 0)
            eager, rounds = _with_times(eager, run), _rounds(run)
        tried = (
            _try_placement(session, check, one, index, rounds)
            for index, one in enumerate(placements)
        )
        rows, results = zip(*tried, strict=True)
        files, network = session.files(), session.network()
    first, best = results[0], choose([*rows])
    return Advice(
        name=request.name,
        stack=stack,
        blocks=", ".join(filter(None, (target.block_names for target in compile_sites.targets))),
        world_size=first.world_size,
        backend=backend,
        device=first.device,
        rehearsal=request.emulates_cuda,
        hardware=first.hardware,
        versions=first.versions,
        eager=eager,
        orders=[*rows],
        advised=best.name if best else None,
        own_compiles=[*compile_sites.own_compiles],
        files=files,
        network=network,
        seconds=round(time.monotonic() - started, 1),
    ).with_results([*results])
