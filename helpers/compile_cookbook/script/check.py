"""The entry point for checking a script, which turns a request into a result."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..check.asking import CauseSearch
from ..report.result import Result, save_with_page
from .earlier_result import EarlierResult
from .request import TIMEOUT, WORLD_SIZE, ScriptRequest
from .session import open_session
from .surroundings import avoid_cpu_kernels_that_fail


def check_script(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    world_size: int = WORLD_SIZE,
    steps: int | None = None,
    timeout: float = TIMEOUT,
    module: bool = False,
    command: bool = False,
    device: str | None = None,
    out: str | os.PathLike[str] | None = None,
    quick: bool = False,
    resume: str | Sequence[object] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    allow_writes: bool = False,
    allow_network: bool = False,
) -> Result:
    """Run an unmodified training script as torchrun would, without compile and as written.

    With `module`, `script` is a module, as for `torchrun -m`. With `command`, it is a program
    that starts its own ranks. `device="cpu"` runs a script that was written for CUDA on CPUs.

    It is followed to the end of a shortened epoch, and for as long as its steps are cheap. With
    `steps`, it is stopped after that many steps of each optimizer. A run may take `timeout`
    seconds. `out` is a folder for the JSON, an HTML report, the logs and the new files of the
    compiled run.

    A `quick` check asks only whether compiled code ran, whether it matches eager in the first
    steps, and whether the replicas agree. It does not search for the cause of a failure.

    If the script saves a checkpoint, it is started again on those files. `resume` has any further
    arguments that it needs in order to load them.

    `baseline` is the JSON file of an earlier check. The result's `regressions` then name each new
    graph break, recompile and warning, and say if less of the model is compiled.

    The job changes none of your files, and uploads nothing. `allow_network` lets it send, and
    `allow_writes` runs it even where its writes cannot be contained.

    A request that cannot be run raises UsageError. Anything else is in the result's `verdict` and
    `warnings`.
    """
    options: dict[str, Any] = {"module": module, "command": command, "device": device, "out": out}
    options |= {"world_size": world_size, "steps": steps, "timeout": timeout, "quick": quick}
    options |= {"allow_writes": allow_writes, "allow_network": allow_network, "resume": resume}
    request = ScriptRequest.of(script, args, **options)
    return run_request(request, baseline=None if baseline is None else EarlierResult.read(baseline))


def run_request(
    request: ScriptRequest, *, find_cause: bool = True, baseline: EarlierResult | None = None
) -> Result:
    """Run the check. Without `find_cause`, a failure leads to no further runs to find its cause."""
    search = find_cause and not request.quick
    cause_search = CauseSearch.FURTHER_RUNS if search else CauseSearch.KNOWN_FAULTS
    with open_session(request, "check") as session:
        check = session.plan_check(cause_search=cause_search, goes_further=True)
        result = session.judge(avoid_cpu_kernels_that_fail(check, request))
        files, logs = session.files(keep=True), session.runs.logs()
        result = replace(result, files=files, network=session.network(), logs=logs)
    if baseline:
        result = baseline.compared_with(result)
    if request.out:  # The logs are left out here because the journal has already written them.
        save_with_page(replace(result, logs={}), request.out, session.runs.journal.stem)
    return result
