"""Rewriting a script's failures so that they show its author's code, and not this package's."""

import re
from dataclasses import replace

from ..core.formats.results import Failure
from ..launch.watch.failures import last_output

# A stack dump lists the innermost frame first. This matches the frame that runs the user's script,
# and all the frames after it, which only started the rank.
_BELOW_THE_SCRIPT = re.compile(
    r'  File "compile_cookbook/launch/in_rank/as_main\.py", line \d+ in .*(\n.+)*'
)
_OWN_FRAMES = re.compile(r'  File "compile_cookbook/[^\n]*\n(?:    [^\n]*\n)*')


def _raised_by_an_instrument(failure: Failure) -> bool:
    """Return whether the innermost frame is ours, and did more than pass the script's call on."""
    innermost = failure.story.rpartition('File "')[2].splitlines()[:2]
    if not failure.exception or len(innermost) < 2:
        return False
    place, code = innermost
    passes_on = re.search(r"\*(args|given|rest|widened|\()|raise StopIteration", code)
    return place.startswith("compile_cookbook/instrument/") and not passes_on


def for_its_author(failure: Failure, log: str, *, timed_out: bool) -> Failure:
    """Remove this package's frames from the traceback of a failure.

    If the script exited by itself, as argparse does, its last output replaces the traceback.
    """
    if failure.exception == "ObserverError":
        return failure
    if _raised_by_an_instrument(failure):
        return replace(
            failure, summary=f"ObserverError: {failure.summary}", exception="ObserverError"
        )
    traceback = _OWN_FRAMES.sub("", _BELOW_THE_SCRIPT.sub("", failure.story) + "\n").strip()
    if failure.exception == "SystemExit":
        printed = log.partition("Traceback (")[0].strip().removesuffix(failure.summary)
        has_only_a_status = re.fullmatch(r"SystemExit: -?\d+", failure.summary) and printed.strip()
        last = f", after: {printed.strip().splitlines()[-1]}" if has_only_a_status else ""
        return replace(failure, summary=failure.summary + last, story=last_output(printed))
    if failure.state == "running" and not timed_out:
        traceback = traceback.partition("\n\n")[0]  # Keep only the stack of the main thread.
    summary = failure.summary.replace(" before its function returned", "")
    return replace(failure, summary=summary, story=re.sub(r"\n{3,}", "\n\n", traceback))
