"""The command's exit status."""

from collections.abc import Iterable
from enum import IntEnum

from ..report.result import Result


class Status(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    NOT_JUDGED = 3


def status_of(result: Result, *, cuda_required: bool) -> Status:
    """Return the exit status for one result.

    Only a recommended recipe can fail. A variant that could not run counts as not judged if the
    user asked for CUDA and the variant was meant to run on a GPU.
    """
    if result.verdict == "unsupported" and cuda_required and result.device != "cpu":
        return Status.NOT_JUDGED
    if result.regressions:
        return Status.FAILED
    if result.verdict == "pass" or not result.recommended:
        return Status.PASSED
    judged = result.verdict not in ("inconclusive", "unsupported")
    return Status.FAILED if judged else Status.NOT_JUDGED


def status_of_notebook(
    results: list[Result], error: Exception | None, *, cuda_required: bool
) -> tuple[Status, str]:
    """Return a notebook's exit status, and a sentence about the error that stopped it.

    The sentence is empty if nothing stopped it, or if a failed check's result already says why.
    """
    statuses, problem = [status_of(r, cuda_required=cuda_required) for r in results], ""
    kind = getattr(error, "ename", type(error).__name__)
    if error and not (kind == "CheckFailed" and any(statuses)):
        problem = f"The notebook stopped with {kind}: {getattr(error, 'evalue', error)}"
        statuses.append(Status.USAGE if kind == "UsageError" else Status.FAILED)
    elif all(result.verdict == "unsupported" for result in results):
        statuses.append(Status.NOT_JUDGED)
    return gravest(statuses), problem


def gravest(statuses: Iterable[Status]) -> Status:
    """Return the most serious of the statuses."""
    order = [Status.PASSED, Status.NOT_JUDGED, Status.USAGE, Status.FAILED]
    return max(statuses, key=order.index, default=Status.PASSED)
