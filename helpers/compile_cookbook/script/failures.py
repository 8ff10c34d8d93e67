"""A script's failures, as its author needs to see them."""

import re
from dataclasses import replace

from ..core.formats.results import Failure
from ..launch.watch.failures import last_output

# In a stack dump, which lists the innermost frame first.
_BELOW_THE_SCRIPT = re.compile(
    r'  File "compile_cookbook/launch/as_main\.py", line \d+ in .*(\n.+)*'
)
_OWN_FRAMES = re.compile(r'  File "compile_cookbook/[^\n]*\n(?:    [^\n]*\n)*')


def for_its_author(failure: Failure, log: str, *, timed_out: bool) -> Failure:
    """For a script that exits, such as from argparse, what it printed replaces the traceback."""
    if failure.exception == "ObserverError":
        return failure
    story = _OWN_FRAMES.sub("", _BELOW_THE_SCRIPT.sub("", failure.story) + "\n").strip()
    if failure.exception == "SystemExit":
        printed = log.partition("Traceback (")[0].strip().removesuffix(failure.summary)
        numeric = re.fullmatch(r"SystemExit: -?\d+", failure.summary) and printed.strip()
        last = f", after: {printed.strip().splitlines()[-1]}" if numeric else ""
        return replace(failure, summary=failure.summary + last, story=last_output(printed))
    if failure.state == "running" and not timed_out:
        story = story.partition("\n\n")[0]  # The main thread.
    summary = failure.summary.replace(" before its function returned", "")
    return replace(failure, summary=summary, story=re.sub(r"\n{3,}", "\n\n", story))
