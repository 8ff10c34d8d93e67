"""The sentences about a fault's cause, and a report of it for PyTorch's issue tracker."""

import re
import shlex
from collections.abc import Sequence

from ...core.formats.results import Cause, Failure, RankFacts, ResultData
from .verdict import count


def _module(cause: Cause) -> str:
    return cause.module or "the model's own forward"


def location(cause: Cause) -> str:
    """Say where the fault starts. Return an empty string if that is not known."""
    where = f" ({cause.where})" if cause.where else ""
    if cause.module is None:
        if cause.departs:
            return f"The {cause.departs} first differs from eager outside any module."
        return f"The error is raised at {cause.where}." if cause.where else ""
    if cause.departs is None:
        return f"The fault starts in {_module(cause)}{where}."
    if cause.departs == "parameter":
        return (
            f"Of the tensors that are wrong, the one nearest the loss is in "
            f"{_module(cause)}{where}."
        )
    return f"The {cause.departs} first differs from eager in {_module(cause)}{where}."


def fix(cause: Cause | None, known: str | None) -> str | None:
    """Combine the fix of a known fault with the change that made the check pass, if any."""
    if not cause:
        return known
    if cause.change:
        return f"{known or ''} The check passes with {cause.change}.".strip()
    place = f" Start with the code at {cause.where}." if cause.where else ""
    return known or f"No change that was tried makes the check pass, so no fix is known.{place}"


def trials(cause: Cause) -> list[str]:
    """Describe each change that was tried, as a clause whose subject is the check."""
    words = {True: "passes", False: "still fails", None: "cannot be judged"}
    return [f"{words[one.passed]} with {one.change}" for one in cause.trials]


def whereabouts(failures: Sequence[Failure], ranks: Sequence[RankFacts]) -> str:
    """Say where each rank was when the run stopped, for at most eight ranks."""

    def describe(failure: Failure) -> str:
        place = "had finished" if failure.state == "finished" else f"was at {failure.where}"
        steps = count(len(ranks[failure.rank].losses), "optimizer step")
        return f"Rank {failure.rank} {place}, after {steps}."

    known = (f for f in failures if f.rank >= 0 and (f.where or f.state == "finished"))
    return " ".join(map(describe, sorted(known, key=lambda failure: failure.rank)[:8]))


def out_of_step(message: str) -> str:
    return f'The ranks fell out of step in their collectives ("{message}").'


def upstream_report(result: ResultData) -> str:
    """Write Markdown for a PyTorch issue. It is empty unless the fault needs torch.compile."""
    if not (cause := result.cause):
        return ""
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    what = "Wrong results" if result.verdict == "mismatch" else "An error"
    part = f", in {cause.part}" if cause.part else ""
    lines = [
        f"{what} under torch.compile{part}",
        result.reason,
        *([f"Command: {shlex.join(result.command)}"] if result.command else []),
        f"Setup: {versions}; {result.hardware}; {result.dist_backend or 'no process group'}; "
        f"backend {result.backend}; {result.precision}",
        *([f"Model: {result.ranks[0].nesting}"] if result.ranks[0].nesting else []),
        *(f"The check {line}" for line in trials(cause)),
    ]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", "".join(lines)))])
    return "\n".join([f"{fence}text", *lines, fence])
