"""Launching a script one way or another, and reading back what its ranks recorded."""

import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from ..judge.between_runs import Steps
from ..judge.verdict import RunEvidence
from ..launch.client import Launcher
from ..launch.protocol import Outcome
from ..observe.store import Run
from ..result import Comparison, Failure, RankFacts
from . import file_stores
from .main import Way, run_on_rank
from .record import ScriptStep
from .request import ScriptRequest

# In a stack dump, which lists the innermost frame first.
_BELOW_THE_SCRIPT = re.compile(r'  File "compile_cookbook/script/main\.py", line \d+ in .*(\n.+)*')
_OWN_FRAMES = re.compile(r'  File "compile_cookbook/[^\n]*\n(?:    [^\n]*\n)*')


@dataclass(frozen=True)
class Ran:
    outcome: Outcome = field(default_factory=Outcome)
    steps: Steps = field(default_factory=list)  # Those that every rank recorded.
    ranks: list[RankFacts] = field(default_factory=list)
    run: Run | None = None

    def evidence(self, rows: list[Comparison]) -> RunEvidence:
        return RunEvidence(self.ranks, rows, self.outcome.failures, self.outcome.timed_out)


def _as_the_scripts(failure: Failure, log: str) -> Failure:
    """Without the frames that started the script, and with what argparse printed as it left."""
    if failure.summary.startswith("ObserverError"):
        return failure
    story = _OWN_FRAMES.sub("", _BELOW_THE_SCRIPT.sub("", failure.story) + "\n").strip()
    printed = log.rpartition("Traceback (most recent call last)")[0].partition("Traceback (")[0]
    if re.fullmatch(r"SystemExit: -?\d+", failure.summary) and printed.strip():
        lines = printed.strip().splitlines()[-15:]
        return Failure(failure.rank, f"{failure.summary}, after: {lines[-1]}", "\n".join(lines))
    return replace(failure, story=story)


class Runs:
    def __init__(
        self,
        request: ScriptRequest,
        launcher: Launcher,
        cores: int,
        on_status: Callable[[str], None],
    ) -> None:
        self.logs: dict[str, str] = {}
        self.count = 0
        self._request, self._launcher, self._on_status = request, launcher, on_status
        # As under torchrun.
        asked = os.environ.get("OMP_NUM_THREADS", "")
        default = 1 if request.settings.world_size > 1 else cores
        self._threads = int(asked) if asked.isdecimal() and int(asked) else default

    def launch(
        self,
        label: str,
        *,
        compiled: bool = False,
        follow: Ran | None = None,
        jostle: int = 0,
        dropout: bool = True,
    ) -> Ran:
        self.count += 1
        settings, run = self._request.settings, Run(self._launcher.scratch, f"run{self.count}")
        way = Way(run, compiled, follow.run if follow else None, jostle, dropout)
        try:
            outcome = self._launcher.run(
                partial(run_on_rank, self._request, way),
                settings.world_size,
                timeout=settings.timeout,
                threads=self._threads,
                on_status=lambda status: self._on_status(f"{label}: {status}"),
                fixed_hashes="PYTHONHASHSEED" not in os.environ,
            )
        finally:
            file_stores.remove(run)
        outcome.failures = [_as_the_scripts(f, outcome.logs[f.rank]) for f in outcome.failures]
        name = f"{run.name}-{label.replace(' ', '-')}"
        self.logs |= {f"{name}-rank{rank}": log for rank, log in enumerate(outcome.logs)}
        ranks, steps = range(settings.world_size), Steps()
        for number in itertools.count(1):
            recorded = [run.step(rank, number) for rank in ranks]
            if len(found := [s for s in recorded if isinstance(s, ScriptStep)]) < len(ranks):
                break
            steps.append(found)
        return Ran(
            outcome, steps, [run.facts(rank, range(1, len(steps) + 2)) for rank in ranks], run
        )
