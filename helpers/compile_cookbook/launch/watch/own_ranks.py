"""Watching a launch whose ranks the agents started themselves."""

from contextlib import suppress

import psutil

from ...core.formats.results import Failure
from ..in_rank.main import STACK_SIGNAL
from . import failures
from .loop import Watched


class OwnLaunch(Watched):
    def _with_file(self, kind: str) -> list[int]:
        return [rank for rank in range(self.world_size) if self.directory.has(kind, rank)]

    def _died(self) -> list[int]:
        return [rank for rank in self._with_file("exit") if not self.directory.has("value", rank)]

    def has_ended(self) -> bool:
        all_have_returned = len(self._with_file("value")) == self.world_size
        return all_have_returned or self.directory.has("finished")

    def seconds_of_grace(self) -> float | None:
        """Wait briefly after a failure, since the rank that caused it may not have reported yet."""
        return 0.2 if self._died() or self._with_file("failure") else None

    def explain(self) -> list[Failure]:
        directory, raised = self.directory, self.raised()
        deaths = [failures.death(directory, r, directory.get("exit", r)) for r in self._died()]
        if not (self.request.peer_stacks and (deaths or raised)):
            return deaths or raised
        return deaths + raised + self._other_ranks({failure.rank for failure in deaths + raised})

    def explain_timeout(self) -> list[Failure]:
        return self._other_ranks(set())

    def _other_ranks(self, failed: set[int]) -> list[Failure]:
        """Ask the ranks that did not fail for their stacks, and report where each one is."""
        others = [rank for rank in self._with_file("process") if rank not in failed]
        running = [rank for rank in others if not self.directory.has("value", rank)]
        for rank in running:
            with suppress(psutil.NoSuchProcess):
                if process := self.directory.get("process", rank).local_process():
                    process.send_signal(STACK_SIGNAL)
        return self.whereabouts(running, [rank for rank in others if rank not in running])
