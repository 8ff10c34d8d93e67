"""The one loop that watches a launch, however its ranks were started."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from ...core.formats.results import Failure
from ..processes import wait_until
from ..protocol import LaunchDirectory, Outcome, Request
from . import failures

# After a rank has failed, its launcher gets this long to report what it knows.
LAUNCHER_GRACE_SECONDS = 8.0


class Watched(ABC):
    """A launch in progress. There is a subclass for each way of starting ranks."""

    def __init__(self, directory: LaunchDirectory, request: Request) -> None:
        self.directory, self.request = directory, request
        self.deadline = request.deadline or time.time() + request.timeout

    @property
    def world_size(self) -> int:
        return self.request.world_size

    @abstractmethod
    def has_ended(self) -> bool:
        """Return whether the launch is over. The loop calls this first in each round."""

    @abstractmethod
    def seconds_of_grace(self) -> float | None:
        """Return how long to wait for further errors if a rank has failed, and otherwise None."""

    @abstractmethod
    def explain(self) -> list[Failure]:
        """Return the failures, with the root cause first. A launch that went well has none."""

    @abstractmethod
    def explain_timeout(self) -> list[Failure]:
        """Report where each rank was when time ran out."""

    def close(self) -> None:  # noqa: B027 - most launches have nothing to do here
        """Clean up after the launch. The agent ends the local processes after this call."""

    def raised(self) -> list[Failure]:
        return failures.raised(self.directory, self.world_size)

    def whereabouts(self, running: Collection[int], finished: Collection[int]) -> list[Failure]:
        """Report the stack of each running rank, and which ranks had finished.

        The caller must already have asked the running ranks to write their stacks.
        """
        wait_until(lambda: all(self.directory.text("stack", rank) for rank in running), 5.0)
        if running:
            time.sleep(0.1)  # A stack is written line by line, so it may not be complete yet.
        stuck = [failures.stuck(self.directory, rank) for rank in running]
        return stuck + [Failure(rank, "had finished", "", "finished") for rank in finished]


def watch(launch: Watched, pause: Callable[[], object]) -> Outcome:
    """Poll the launch until it ends, fails or runs out of time. `pause` waits between rounds."""
    outcome, give_up_at = Outcome(), math.inf
    try:
        # A process of the job creates this file when it finds that the run is of no use.
        while not launch.directory.has("stop"):
            if launch.has_ended() or time.monotonic() > give_up_at:
                outcome = Outcome(failures=launch.explain())
                break
            grace = launch.seconds_of_grace()
            give_up_at = math.inf if grace is None else min(give_up_at, time.monotonic() + grace)
            if grace is None and time.time() > launch.deadline:
                outcome = Outcome(timed_out=True, failures=launch.explain_timeout())
                break
            pause()
    finally:
        launch.close()
    outcome.world_size = launch.world_size
    return outcome
