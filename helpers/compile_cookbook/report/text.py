"""Reports as plain text."""

import textwrap

from ..core.formats.results import ResultData
from ..core.formats.timings import TimingData
from ..core.system.text import printable
from . import checklist, events, facts
from .sentences import cause
from .timing import tables as timing_tables

_TRACEBACK_LINES = 25


def _worst(result: ResultData) -> str:
    """Describe the comparison whose error is largest in proportion to its tolerance."""
    row = max(result.worst, key=lambda row: row.ratio)
    what = "the loss" if row.kind == "loss" else f"{row.name} ({row.kind})"
    what = row.name if row.kind == "output" else what
    how = row.problem or f"is off by {row.error:.1e}, and the tolerance is {row.allowance:.1e}"
    return f"Worst comparison: at step {row.step}, {what} {how}."


def result(result: ResultData) -> str:
    lines = [
        *(checklist.as_text(result.checklist) or [result.reason]),
        f"Run: {facts.setup(result)}",
    ]
    lines += [f"{label}: {text}" for label, text in facts.summary(result).items()]
    if result.worst:
        lines.append(_worst(result))
    # A script's report is usually read only in a terminal, so it always lists these events.
    if result.arguments is not None or result.verdict == "not_compiled":
        lines += events.as_text(result.ranks)
    lines += [f"{label}: {text}" for label, text in facts.files(result).items()]
    lines += [f"Note: {note}" for note in result.notes]
    for failure in result.failures if result.verdict == "timeout" else result.failures[:1]:
        traceback = failure.story.splitlines()
        # A traceback ends with the cause, and a stack dump starts with it.
        shown = (
            traceback[:_TRACEBACK_LINES]
            if result.verdict == "timeout"
            else traceback[-_TRACEBACK_LINES:]
        )
        lines += [
            f"{failure.who.capitalize()}:",
            *(f"  {line}" for line in shown or [failure.summary]),
        ]
    if other := result.eager_failure:
        shown = other.story.splitlines()[-_TRACEBACK_LINES:] or [other.summary]
        lines += [f"{other.who.capitalize()}, without compile:", *(f"  {line}" for line in shown)]
    if block := cause.upstream_report(result):
        lines += ["For a report to PyTorch:", block]
    advice = [*facts.advice(result).items(), *facts.warnings(result)]
    lines += [f"{label}: {text}" for label, text in advice]
    return f"{facts.heading(result)}\n" + textwrap.indent(printable("\n".join(lines)), "  ")


def aligned(rows: list[list[str]]) -> list[str]:
    """Format a table as lines of text, with its columns padded to equal widths."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def timing(timing: TimingData) -> str:
    tables, lines = timing_tables, [timing_tables.setup(timing)]
    for link in timing.links:
        lines.append(
            f"{tables.link_title(timing, link)}. {tables.communication(timing, link)}".strip()
        )
        lines += aligned(tables.speeds(timing, link))
    lines += ["Compile time and memory.", *aligned(tables.costs(timing)), *tables.remarks(timing)]
    return f"{timing.name}: timed\n" + textwrap.indent("\n".join(lines), "  ")
