"""A result as plain text."""

import textwrap

from ..result import Result
from . import facts

_STORY_LINES = 25
_EVENTS = 20


def render(result: Result) -> str:
    lines = [result.reason, f"Run: {facts.setup(result)}"]
    lines += [f"{label}: {text}" for label, text in facts.summary(result).items()]
    if result.worst:
        row = max(result.worst, key=lambda row: row.ratio)
        amount = row.problem or f"{row.error:.1e} of {row.allowance:.1e} allowed"
        lines.append(f"Worst: {row.kind} {row.name} at step {row.step}, {amount}")
    if result.arguments is not None:  # A terminal is the only place where a script's are seen.
        events = facts.compiler_events(result)
        lines += events[:_EVENTS]
        lines += [f"The JSON has {len(events) - _EVENTS} more."] * (len(events) > _EVENTS)
    lines += [f"Note: {note}" for note in result.notes]
    for failure in result.failures if result.verdict == "timeout" else result.failures[:1]:
        story = failure.story.splitlines()
        # A traceback ends with the cause, and a stack dump starts with it.
        shown = story[:_STORY_LINES] if result.verdict == "timeout" else story[-_STORY_LINES:]
        lines += [
            f"{failure.who.capitalize()}:",
            *(f"  {line}" for line in shown or [failure.summary]),
        ]
    lines += [f"{label}: {text}" for label, text in facts.advice(result).items()]
    return f"{result}\n" + textwrap.indent("\n".join(lines), "  ")
