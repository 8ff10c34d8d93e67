"""Reading what went wrong from a launch directory."""

import re
import signal

from ...core.formats.results import Failure
from ..protocol import LaunchDirectory

# What a healthy rank raises when a peer has gone.
_PEER_LOST = re.compile(r"Connection (closed|reset|refused)|Broken pipe|ncclRemoteError")


def lost_a_peer(failure: Failure) -> bool:
    return bool(_PEER_LOST.search(failure.summary))


def last_words(directory: LaunchDirectory, rank: int) -> str:
    """Its last output and, after a fatal signal, the thread that got it or else the main one."""
    threads = _threads(directory, rank)
    current = [thread for thread in threads if thread.startswith("Current")]
    return "\n\n".join(
        [*(current or threads)[:1], last_output(directory.text("log", rank))]
    ).strip()


def last_output(log: str, lines: int = 15) -> str:
    text = "\n".join(log.strip().splitlines()[-lines:])
    return f"Its last output:\n{text}" if text else "It printed nothing."


def telling_line(log: str) -> str:
    """The first error in a launcher's output, since the later ones report it. Or the last line."""
    error = re.search(
        r"(?m)^(?:\[rank\d+\]: |\S+: )?([\w.]*(?:Error|Exception)\b.*|error: .*)", log
    )
    return error[1] if error else "".join(log.strip().splitlines()[-1:])


def _threads(directory: LaunchDirectory, rank: int) -> list[str]:
    """The main one first. faulthandler lists it last, and native threads with no frames too."""
    dump = directory.text("stack", rank)
    return [thread.strip() for thread in reversed(dump.split("\n\n")) if "File " in thread]


def death(directory: LaunchDirectory, rank: int, exit_code: int | None) -> Failure:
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
    stacks = "\n\n".join(_threads(directory, rank))
    return Failure(rank, "was still running", stacks or "It gave no stack.", "running")


def raised(directory: LaunchDirectory, world_size: int) -> list[Failure]:
    found = [directory.get("failure", r) for r in range(world_size) if directory.has("failure", r)]
    # By when each error first appeared, so that ranks with the same error stay in rank order.
    first_seen = {failure.summary: at for at, failure in sorted(found, key=lambda f: -f[0])}
    return sorted(
        (failure for _, failure in found),
        key=lambda failure: (lost_a_peer(failure), first_seen[failure.summary]),
    )
