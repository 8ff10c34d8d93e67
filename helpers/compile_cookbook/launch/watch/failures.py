"""Reading what went wrong from a launch directory."""

import re
import signal

from ...core.formats.results import Failure
from ..protocol import LaunchDirectory

# A healthy rank raises one of these errors when another rank has gone.
_PEER_LOST = re.compile(r"Connection (closed|reset|refused)|Broken pipe|ncclRemoteError")


def lost_a_peer(failure: Failure) -> bool:
    return bool(_PEER_LOST.search(failure.summary))


def last_words(directory: LaunchDirectory, rank: int) -> str:
    """Return the stack of a rank that has died, if it left one, and then its last output.

    The stack is that of the thread which received the fatal signal, or else of the main thread.
    """
    threads = _thread_stacks(directory, rank)
    current = [thread for thread in threads if thread.startswith("Current")]
    return "\n\n".join(
        [*(current or threads)[:1], last_output(directory.text("log", rank))]
    ).strip()


def last_output(log: str, lines: int = 15) -> str:
    text = "\n".join(log.strip().splitlines()[-lines:])
    return f"Its last output:\n{text}" if text else "It printed nothing."


def telling_line(log: str) -> str:
    """Return the first error in a launcher's output, or the last line if there is no error.

    The later errors usually only report the first one.
    """
    error = re.search(
        r"(?m)^(?:\[rank\d+\]: |\S+: )?([\w.]*(?:Error|Exception)\b.*|error: .*)", log
    )
    return error[1] if error else "".join(log.strip().splitlines()[-1:])


def _thread_stacks(directory: LaunchDirectory, rank: int) -> list[str]:
    """Return the stack of each of the rank's threads, with the main thread first.

    faulthandler lists the main thread last. It also lists native threads, which have no Python
    frames and are left out here.
    """
    dump = directory.text("stack", rank)
    return [thread.strip() for thread in reversed(dump.split("\n\n")) if "File " in thread]


def death(directory: LaunchDirectory, rank: int, exit_code: int | None) -> Failure:
    """Describe a rank whose process ended before its function returned."""
    if exit_code is None:
        summary = "exited before its function returned"
    elif exit_code >= 0:
        summary = f"exited with status {exit_code} before its function returned"
    else:
        summary = f"was killed by {signal.strsignal(-exit_code)} (signal {-exit_code})"
        if exit_code == -signal.SIGKILL:
            summary = "was killed by SIGKILL, which is also how the system ends a process that "
            summary += "runs out of memory"
    return Failure(rank, summary, last_words(directory, rank))


def stuck(directory: LaunchDirectory, rank: int) -> Failure:
    """Describe a rank that is still running, with the stacks that it has written."""
    stacks = "\n\n".join(_thread_stacks(directory, rank))
    return Failure(rank, "was still running", stacks or "It gave no stack.", "running")


def raised(directory: LaunchDirectory, world_size: int) -> list[Failure]:
    """Return the errors that the ranks raised, with the likeliest root cause first."""
    found = [directory.get("failure", r) for r in range(world_size) if directory.has("failure", r)]
    # The errors are sorted by when each message first appeared, so that ranks with the same error
    # stay in rank order. Errors that only report a lost peer come last.
    first_seen: dict[str, float] = {}
    for raised_at, failure in found:
        first_seen[failure.summary] = min(raised_at, first_seen.get(failure.summary, raised_at))
    return sorted(
        (failure for _, failure in found),
        key=lambda failure: (lost_a_peer(failure), first_seen[failure.summary]),
    )
