"""The entry point for comparing two launch lines. docs/compare.md describes the method."""

import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..core.formats.results import Files, Network, Note, Remark
from ..core.recording import Recording
from ..core.spec import RankChange, RunSpec
from ..core.training import Rounds
from ..instrument.changes import CountBatches, LowPrecisionNoise, OnlyProcessGroups
from ..instrument.changes.by_name import HoldChance, RecordByName, Source
from ..judge import by_name
from ..judge.decide import Evidence, decide
from ..judge.lines import Data, TwoRuns
from ..judge.rounds import MOST_ROUNDS, find_rounds
from ..launch.machine import versions
from ..report.result import Result, new_result, save_with_page, with_notes
from ..report.sentences import lines as wording
from ..report.sentences.division import joined
from ..report.sentences.lines import Outcome
from .lines import request_for
from .request import TIMEOUT, WORLD_SIZE, ScriptRequest
from .session import Session, open_session
from .surroundings import blame_surroundings

Line = str | Sequence[object]


def compare_lines(
    first: Line,
    second: Line,
    *,
    world_size: int = WORLD_SIZE,
    steps: int | None = None,
    timeout: float = TIMEOUT,
    device: str | None = None,
    out: str | os.PathLike[str] | None = None,
    allow_writes: bool = False,
    allow_network: bool = False,
) -> Result:
    """Say whether two launch lines train alike, whatever their ranks and their sharding.

    Each line is a string as you would type it, or a list of its words. A line that starts with a
    Python file is run on `world_size` ranks, as torchrun would run it. The other arguments mean the
    same as for `check_script`.
    """
    options: dict[str, Any] = {"world_size": world_size, "steps": steps, "timeout": timeout}
    options |= {"device": device, "out": out}
    options |= {"allow_writes": allow_writes, "allow_network": allow_network}
    return compare_requests(request_for(first, **options), request_for(second, **options))


@dataclass(frozen=True)
class _Side:
    session: Session
    letter: str
    source: Source | None = None

    @cached_property
    def recording(self) -> RecordByName:
        request = self.session.request
        steps = request.settings.steps if request.has_step_limit else MOST_ROUNDS
        return RecordByName(steps, keeps_steps=0 if self.source else steps, source=self.source)

    @cached_property
    def as_written(self) -> RunSpec:
        request = self.session.request
        size = None if request.form == "command" else request.settings.world_size
        spec = RunSpec(f"line {self.letter}", compiled=True, world_size=size)
        return self.session.find_how_to_start(spec.changed(self.recording, CountBatches()))

    @cached_property
    def rounds(self) -> Rounds | None:
        return find_rounds(self.run(self.as_written).training)

    def held(self, source: Source | None, *changes: RankChange) -> RunSpec:
        """This run is eager, since nothing can be held equal inside compiled code."""
        label = f"line {self.letter}, {'calibrating' if changes else 'with randomness held equal'}"
        launching = tuple(filter(None, [self.as_written.get(OnlyProcessGroups)]))
        spec = replace(self.as_written, label=label, compiled=False, changes=launching)
        recording = replace(self.recording, source=source)
        return spec.changed(recording, HoldChance(self.rounds), *changes)

    def run(self, spec: RunSpec) -> Recording:
        return self.session.runs.get(spec)

    def as_source(self, spec: RunSpec) -> Source:
        return Source(self.session.runs.store(spec), len(self.run(spec).ranks))

    def problem(self) -> Outcome | None:
        """Say why this line gave nothing to compare."""
        run, session = self.run(self.as_written), self.session
        if run.named_steps and not run.failures:
            return None
        evidence, has_gpus = Evidence(run, run), bool(session.machine.gpus)
        decision = decide(evidence)
        found = blame_surroundings(
            session.request, session.runs.sandbox, has_gpus, decision, evidence
        )
        fix = found.fault.fix if found and found.fault else None
        return wording.did_not_run(self.letter, run, found.decision if found else decision, fix)


def _tolerance(sides: Sequence[_Side], held: Sequence[RunSpec], source: Source) -> float | None:
    """Measure what low precision does to each line's gradients. Return None if that fails."""
    tolerance = by_name.FULL_PRECISION
    for side, spec in zip(sides, held, strict=True):
        run = side.run(spec)
        if by_name.is_low_precision(run.named_steps):
            gaps = TwoRuns(run, side.run(side.held(source, LowPrecisionNoise()))).gaps
            if not gaps:
                return None
            sizes = (2 * gap.size() for gap in gaps.values())
            tolerance = max(tolerance, by_name.LOW_PRECISION, *sizes)
    return tolerance


def _with_chance_held(first: _Side, second: _Side, as_written: TwoRuns) -> Outcome:
    """The gradients differ. Rule out other data, other random numbers and rounding."""
    source = first.as_source(own := first.held(None))
    runs = TwoRuns(first.run(own), second.run(theirs := second.held(source)))
    if not runs.gaps:
        return wording.could_not_hold(runs)
    data = [runs.data(index, (first.rounds, second.rounds)) for index in range(len(runs.steps))]
    same = next((index for index, one in enumerate(data) if not one.are_same), len(data))
    runs, as_written = replace(runs, most_steps=same), replace(as_written, most_steps=same)
    if not runs.gaps:
        return wording.other_data(same + 1, data[same])
    if (tolerance := _tolerance((first, second), (own, theirs), source)) is None:
        return wording.not_calibrated()
    found = wording.compared(runs, tolerance, data[0])
    if found.verdict == "pass" and as_written.gradients(tolerance):
        if (held := runs.held_equal(0)) != runs.held_equal(1):
            return wording.other_randomness(held, runs.held_equal(1))
        if not held:
            return wording.compared(as_written, tolerance, data[0], only_with_compile=True)
        found = replace(found, notes=[Remark(Note.COMPARED_WHEN_HELD, held=joined(held))])
    if found.verdict == "pass" and same < len(data) and data[same].are_same is False:
        return wording.other_data(same + 1, data[same])
    return found


def _compare(first: _Side, second_session: Session) -> tuple[Outcome, list[Recording]]:
    if problem := first.problem():
        return problem, []
    second = _Side(second_session, "B", first.as_source(first.as_written))
    if problem := second.problem():
        return problem, []
    runs = TwoRuns(first.run(first.as_written), second.run(second.as_written))
    if obstacle := wording.cannot_be_compared(runs):
        found = obstacle
    elif runs.gradients(by_name.FULL_PRECISION):
        found = _with_chance_held(first, second, runs)
    else:
        found = wording.compared(runs, by_name.FULL_PRECISION, Data(are_same=None))
    return found, [runs.first, runs.second]


def _files_and_network(sessions: Sequence[Session]) -> tuple[Files, Network]:
    """Neither line's files are kept, because line B trains with line A's weights."""
    (a, b), (c, d) = (one.files() for one in sessions), (one.network() for one in sessions)
    weakest = b if a.protection == "overlay" or b.protection == "none" else a
    files = Files(
        weakest.protection,
        created=sorted({*a.created, *b.created}),
        spared=sorted({*a.spared, *b.spared}),
        refused=sorted({*a.refused, *b.refused}),
    )
    sites, stopped = sorted({*c.downloaded_from, *d.downloaded_from}), [*c.stopped, *d.stopped]
    return files, Network(c.allowed, sites, list(dict.fromkeys(stopped)))


def compare_requests(first: ScriptRequest, second: ScriptRequest) -> Result:
    started = time.monotonic()
    with open_session(first, "compare") as one, open_session(second, "compare") as other:
        found, runs = _compare(_Side(one, "A"), other)
        files, network = _files_and_network([one, other])
        logs = {
            f"{k}-{n}": v
            for k, s in zip("AB", (one, other), strict=True)
            for n, v in s.runs.logs().items()
        }
    lines = [shlex.join(request.launch_line) for request in (first, second)]
    gpus = [run.named_steps[-1][0].gpu for run in runs if run.named_steps]
    device = "unknown" if len(gpus) < 2 else "cuda" if all(gpus) else "cpu"
    result = new_result(
        first.settings,
        name="line A against line B",
        recipe="compare",
        recommended=True,
        verdict=found.verdict,
        reason=found.reason,
        checklist=wording.checklist(found, lines, runs),
        failures=found.failures,
        fix=found.fix,
        steps=found.steps,
        world_size=len(runs[0].ranks) if runs else first.settings.world_size,
        **dict.fromkeys(("backend", "precision"), "unknown"),
        device=device,
        dist_backend="",
        model=first.name,
        batch_size=0,
        hardware=one.machine.describe(
            replace(first.settings, device=device), gpus[0] if gpus else None
        ),
        versions=versions(),
        arguments=lines,
        files=files,
        network=network,
        seconds=round(time.monotonic() - started, 1),
    )
    emulated = [Remark(Note.CUDA_EMULATED)] if first.emulates_cuda else []
    result = with_notes(result, [*emulated, *found.notes])
    if first.out:  # The journals have already written the logs.
        save_with_page(result, first.out, one.runs.journal.stem)
    return replace(result, logs=logs)
