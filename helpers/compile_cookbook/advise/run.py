"""The entry point of `advise`, which turns a request into advice."""

import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..check.asking import CauseSearch
from ..core.errors import UsageError
from ..core.formats.advice import BUDGET, Candidate
from ..core.placements import CompileSites
from ..core.system.paths import portable
from ..launch.machine import cpp_compiler_name, versions
from ..report.advice import Advice
from ..report.result import Result, save_with_page
from ..script.request import ScriptRequest
from ..script.runs import OutOfTime
from ..script.session import Session, open_session
from .changes import FindCompileSites
from .evidence import REASONS
from .placements import targets_of_all_ranks
from .plans import Plan, Script
from .search import Search
from .source import CannotEdit
from .trials import Trials

# The rest of the budget is kept for checking the patch in full, and for timing it again.
_SHARE_FOR_THE_SEARCH = 0.65


@dataclass(frozen=True)
class Options:
    only: Candidate | None = None
    budget: float = BUDGET
    time_on_cpu: bool = False


def advise(request: ScriptRequest, options: Options | None = None) -> Advice | Result:
    """Return the advice, or the result of a check if the script fails even in eager mode."""
    options = options or Options()
    if request.settings.backend == "inductor" and not shutil.which(cpp_compiler_name()):
        raise UsageError("Inductor needs a C++ compiler. Install g++, or use --backend aot_eager.")
    with open_session(request, "advise") as session:
        if not session.runs.sandbox.library:
            raise UsageError(
                "advise applies its patches to copies in its sandbox, which needs Linux and a C "
                "compiler. Install gcc."
            )
        session.runs.deadline = session.started + options.budget
        try:
            found = _advise(session, options)
        except OutOfTime:
            raise UsageError(
                f"The budget of {options.budget:g} seconds ran out before the script had run "
                f"without compile. Raise --budget."
            ) from None
    if request.out and isinstance(found, Advice):
        found.save(request.out)
    elif request.out and isinstance(found, Result):
        save_with_page(found, request.out)
    return found


def _require_a_place(script: Script, only: Candidate | None) -> None:
    """Raise UsageError before anything is timed, if there is nothing that could be tried."""
    reasons = []
    for placement in [only] if only and only not in REASONS else script.placements():
        try:
            script.patch(Plan(placement))
            return
        except CannotEdit as error:
            reasons.append(str(error))
    if only not in REASONS:
        raise UsageError(f"There is no place for compile, because {reasons[0]}.")


def _ends_in_time(session: Session, deadline: float, step: Callable[[], None]) -> bool:
    session.runs.deadline = deadline
    try:
        step()
    except OutOfTime:
        return False
    return True


def _describe_blocks(sites: CompileSites) -> str:
    counts = Counter[str]()
    for blocks in (blocks for target in sites.targets for blocks in target.blocks):
        counts[blocks.kind] += blocks.count
    return ", ".join(f"{count} × {kind}" for kind, count in counts.items())


def _advise(session: Session, options: Options) -> Advice | Result:
    request, end = session.request, session.runs.deadline
    check = session.plan_check(FindCompileSites(), cause_search=CauseSearch.KNOWN_FAULTS)
    eager_run = check.runs.get(check.eager)
    if eager_run.failures or not eager_run.steps:
        return replace(session.judge(check), files=session.files(), network=session.network())
    by_rank, conditions = eager_run.compile_sites, eager_run.steps[0][0].conditions
    sites = replace(by_rank[0], targets=targets_of_all_ranks(by_rank))
    stack = eager_run.compilations[0].stack
    script = Script(sites, stack, request.settings.backend, request.emulates_cuda)
    _require_a_place(script, options.only)

    trials = Trials(session, check, is_timed=options.time_on_cpu or not request.emulates_cuda)
    trials.time_eager()
    search = Search(script, trials, on_gpus=conditions.device == "cuda")

    def keep_time_for_the_end() -> None:
        session.runs.deadline = session.started + _SHARE_FOR_THE_SEARCH * options.budget

    look = partial(search.run, keep_time_for_the_end)
    look = partial(search.run_only, options.only) if options.only else look
    has_searched = _ends_in_time(session, end, look)
    if options.only and (reason := search.not_tried.get(options.only)):
        raise UsageError(f"--only {options.only} cannot be tried, because {reason}.")
    is_checked = _ends_in_time(session, end, search.check_the_patch)
    is_confirmed = is_checked and _ends_in_time(session, end, search.confirm)

    if not (has_searched or options.only):
        done = {*search.not_tried, *(trial.row.candidate for trial in search.tried)}
        left = (one for one in (*script.placements(), *REASONS) if one not in done)
        search.not_tried |= dict.fromkeys(left, "the time budget ran out")
    final = search.kept[-1].plan if search.kept else None
    for trial in search.kept:
        assert final is not None
        trial.row.kept = trial.row.candidate in (final.placement, *final.changes)
    settings = replace(request.settings, device=conditions.device)
    own = (portable(f"{one.site.file}:{one.site.span[0]}") for one in sites.own_compiles)
    advice = Advice(
        name=request.name,
        stack=script.stack,
        blocks=_describe_blocks(by_rank[0]),
        world_size=len(eager_run.ranks),
        backend=request.settings.backend,
        device=conditions.device,
        rehearsal=request.emulates_cuda,
        hardware=session.machine.describe(settings, conditions.gpu),
        versions=versions(),
        eager=trials.eager,
        orders=[trial.row for trial in search.tried],
        advised=search.kept[-1].row.name if search.kept else None,
        own_compiles=list(dict.fromkeys(own)),
        files=session.files(),
        network=session.network(),
        seconds=round(time.monotonic() - session.started, 1),
        confirmation=search.confirmation,
        not_tried={str(candidate): why for candidate, why in search.not_tried.items()},
        out_of_time=not (has_searched and is_confirmed),
        checked=search.checked,
        switches=script.switches(),
        loader_workers=max((times.loader_workers for times in trials.eager_times), default=0),
    )
    advice.finding = advice.decide()
    return advice.with_results([*(trial.result for trial in search.tried), *search.full_checks])
