"""Reading what went wrong from a launch directory."""

import re
import signal

from ..core.results import Failure
from .protocol import LaunchDirectory

# What a healthy rank raises when a peer has gone.
_PEER_LOST = re.compile(r"Connection (closed|reset|refused)|Broken pipe|ncclRemoteError")


def lost_a_peer(failure: Failure) -> bool:
    return bool(_PEER_LOST.search(failure.summary))


def last_words(directory: LaunchDirectory, rank: int) -> str:
    log_tail = "\n".join(directory.text("log", rank).splitlines()[-20:])
    return f"{log_tail}\n{directory.text('stack', rank)}".strip()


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
    """faulthandler lists the oldest thread last, and native threads with no frames among them."""
    dump = directory.text("stack", rank)
    threads = [thread.strip() for thread in dump.split("\n\n") if "File " in thread]
    return Failure(
        rank, "was still running", "\n\n".join(reversed(threads)) or "It gave no stack.", "running"
    )


def raised(directory: LaunchDirectory, world_size: int) -> list[Failure]:
    found = [directory.get("failure", r) for r in range(world_size) if directory.has("failure", r)]
    # By when each error first appeared, so that ranks with the same error stay in rank order.
    first_seen = {failure.summary: at for at, failure in sorted(found, key=lambda f: -f[0])}
    return sorted(
        (failure for _, failure in found),
        key=lambda failure: (lost_a_peer(failure), first_seen[failure.summary]),
    )
