"""Reports as plain text."""

import textwrap

from ..core.formats.results import ResultData
from ..core.formats.timings import TimingData
from ..core.system.text import printable
from . import checklist, facts
from .sentences import cause
from .timing import tables as timing_tables

_STORY_LINES = 25
_EVENTS = 20


def events(result: ResultData) -> list[str]:
    """The graph breaks and recompiles."""
    found = facts.compiler_events(result)
    return found[:_EVENTS] + [f"The JSON has {len(found) - _EVENTS} more."] * bool(found[_EVENTS:])


def result(result: ResultData) -> str:
    lines = [
        *(checklist.as_text(result.checklist) or [result.reason]),
        f"Run: {facts.setup(result)}",
    ]
    lines += [f"{label}: {text}" for label, text in facts.summary(result).items()]
    if result.worst:
        row = max(result.worst, key=lambda row: row.ratio)
        amount = row.problem or f"{row.error:.1e} of {row.allowance:.1e} allowed"
        lines.append(f"Worst: {row.kind} {row.name} at step {row.step}, {amount}")
    # A terminal is the only place where a script's are seen.
    if result.arguments is not None or result.verdict == "not_compiled":
        lines += events(result)
    lines += [f"{label}: {text}" for label, text in facts.files(result).items()]
    lines += [f"Note: {note}" for note in result.notes]
    for failure in result.failures if result.verdict == "timeout" else result.failures[:1]:
        story = failure.story.splitlines()
        # A traceback ends with the cause, and a stack dump starts with it.
        shown = story[:_STORY_LINES] if result.verdict == "timeout" else story[-_STORY_LINES:]
        lines += [
            f"{failure.who.capitalize()}:",
            *(f"  {line}" for line in shown or [failure.summary]),
        ]
    if block := cause.upstream_report(result):
        lines += ["For a report to PyTorch:", block]
    advice = [*facts.advice(result).items(), *facts.warnings(result)]
    lines += [f"{label}: {text}" for label, text in advice]
    return f"{facts.heading(result)}\n" + textwrap.indent(printable("\n".join(lines)), "  ")


def aligned(rows: list[list[str]]) -> list[str]:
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
