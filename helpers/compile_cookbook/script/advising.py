"""`advise` from the request to the advice: which runs it needs."""

import time
from dataclasses import replace

from ..core.advice import LEAST_ROUNDS, Row, choose
from ..core.errors import UsageError
from ..core.orders import Order, Survey, Times
from ..core.recording import Recording
from ..launch.machine import Machine
from ..report.advice import Advice
from ..report.result import Result, save_with_page
from .advise.orders import candidates
from .advise.patch import patch
from .advise.timer import WARM_UP
from .check import judge_runs, open_runs
from .request import ScriptRequest
from .runs import Runs

_TIMING_SECONDS, _ROUNDS = 10, (10, 100)  # For each order. Slow steps get the fewest rounds.


def _with_times(row: Row, run: Recording) -> Row:
    """A step lasts as long as it does on the slowest rank."""
    ranks: list[Times] = run.times
    if run.failures or not all(times.first_step for times in ranks):
        why = run.failures[0].summary.partition("\n")[0] if run.failures else "it took no step"
        warning = f"A longer run than the check's stopped, with or without compile to blame: {why}"
        return replace(row, not_timed=f"its run stopped: {why}", warnings=[*row.warnings, warning])
    compiled, eager = (
        list(map(max, zip(*(getattr(times, side) for times in ranks), strict=False)))
        for side in ("compiled", "eager")
    )
    rounds = min(len(compiled), len(eager))
    short = f"the script ends before {1 + WARM_UP + 2 * LEAST_ROUNDS} optimizer steps"
    return replace(
        row,
        first_step=max(times.first_step for times in ranks),
        seconds=compiled[:rounds],
        eager_seconds=eager[:rounds],
        peak_bytes=max(times.peak_bytes for times in ranks) or None,
        not_timed=short if row.verdict and rounds < LEAST_ROUNDS else "",
    )


def _rounds(eager: Recording) -> int:
    step = max((min(times.warm_up) for times in eager.times if times.warm_up), default=1.0)
    return max(_ROUNDS[0], min(_ROUNDS[1], int(_TIMING_SECONDS / 2 / step)))


def _try(runs: Runs, machine: Machine, order: Order | None, rounds: int) -> tuple[Row, Result]:
    """The timed run comes first, so that it meets the empty cache that the check then uses."""
    name = order.name if order else "as written"
    runs.try_order(name, order)
    timed = runs.timed(rounds, compiled=True) if rounds else None
    result = replace(judge_runs(runs, machine, narrow=False), recipe="advise")
    row = Row(name, result.verdict, result.reason, [found.message for found in result.warnings])
    if result.verdict == "pass":
        row.prefixed_keys = any("OptimizedModule" in facts.nesting for facts in result.ranks)
        row = _with_times(row, timed) if timed else row
    row.patch, row.places = patch(order) if order else ("", [])
    return row, replace(result, name=f"{result.name}, {name}")


def advise(request: ScriptRequest, *, new_interpreters: bool = True) -> Advice | Result:
    """The result of its check instead, if the script does not train even without compile."""
    found = _inquire(request, new_interpreters)
    if request.out and isinstance(found, Advice):
        found.save(request.out)
    elif request.out and isinstance(found, Result):
        save_with_page(found, request.out)
    return found


def _inquire(request: ScriptRequest, new_interpreters: bool) -> Advice | Result:
    started, machine, backend = time.monotonic(), Machine.detect(), request.settings.backend
    if backend == "inductor" and not machine.cpp_compiler:
        raise UsageError("Inductor needs a C++ compiler. Install g++, or use --backend aot_eager.")
    with open_runs(request, machine, new_interpreters, survey=True) as runs:
        control = runs.control()
        if control.failures or not control.steps:
            result = judge_runs(runs, machine, narrow=False)
            return replace(result, files=runs.files(keep=False), network=runs.sandbox.network())
        survey: Survey = control.surveys[0]
        stack = control.compilations[0].stack
        orders: list[Order | None] = [*candidates(stack, survey, backend)]
        if not (orders := [None] * bool(survey.own_compiles) + orders):
            raise UsageError(
                "There is no place for compile: no variable of the script holds the model where "
                "its optimizer or its DDP wrapper is made. Give the model a name before that line."
            )
        eager, rounds = Row("eager", prefixed_keys=False), 0
        if not request.rehearse:
            run = runs.timed(0, compiled=False)
            eager, rounds = _with_times(eager, run), _rounds(run)
        rows, results = zip(*(_try(runs, machine, order, rounds) for order in orders), strict=True)
        files, network = runs.files(keep=False), runs.sandbox.network()
    first, best = results[0], choose([*rows])
    return Advice(
        name=request.name,
        stack=stack,
        blocks=", ".join(filter(None, (target.block_names for target in survey.targets))),
        world_size=first.world_size,
        backend=backend,
        device=first.device,
        rehearsal=request.rehearse,
        hardware=first.hardware,
        versions=first.versions,
        eager=eager,
        orders=[*rows],
        advised=best.name if best else None,
        own_compiles=[*survey.own_compiles],
        files=files,
        network=network,
        seconds=round(time.monotonic() - started, 1),
    ).with_results([*results])
