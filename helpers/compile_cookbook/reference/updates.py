"""Comparing a run's updates with what the workload's optimizer makes of the run's own gradients."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..core.formats.results import Comparison, Note, Problem, Remark
from ..core.recording import Step, Table
from ..judge.along_gradient import Replayed, compare_along_gradients
from ..judge.assemble import Whole, assemble, seen_from
from ..judge.compare import Expected, Ranks, Rows, Steps, compare_updates
from ..judge.decide import first_finding
from ..judge.tolerances import FULL_PRECISION, Precision
from ..launch.in_rank.main import report_status
from ..workloads.plan import Plan
from .replay import OneProcess
from .schedule import Schedule, distinct_readings
from .sixteen_bits import Notice16Bits, Widen16Bits

_LEAST_MOVED = 8  # Other rounding alone cannot keep this many elements where they were.


@dataclass
class Updates:
    rows: Rows = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)


def replay_updates(plan: Plan, steps: Steps, leader: Steps, idle: list[set[str]]) -> Updates:
    """Judge the updates in `steps`, each of which started from the weights of the `leader` run."""
    if not (steps := steps[: len(idle)]):
        return Updates()
    attempts = []
    for reading in distinct_readings(steps):
        attempts.append(found := _with_reading(plan, steps, leader, idle, reading))
        if not first_finding(found.rows):
            return found
    # The reading that explains the most steps is the one that the optimizer used.
    return max(attempts, key=lambda one: min(row.step for row in one.rows if row.failed))


def _with_reading(
    plan: Plan, steps: Steps, leader: Steps, idle: list[set[str]], reading: int
) -> Updates:
    rows: Rows = []
    notes: dict[object, Remark] = {}  # Each kind of note is given once.
    for ranks in _ranks_with_equal_tensors(plan, steps, leader):
        places = set(map(plan.topology(1).place, ranks))
        found = _OptimizerReplay(plan, steps, leader, idle, ranks[0], reading).judge()
        rows += [row for row in found.rows if plan.topology(row.step).place(row.rank) in places]
        notes |= {note.kind: note for note in found.notes}
    return Updates(rows, list(notes.values()))


def _ranks_with_equal_tensors(plan: Plan, steps: Steps, compiled_run: Steps) -> list[list[int]]:
    """Take one rank for each stage and tensor-parallel index, and group those with equal tensors.

    Each of these ranks computes the gradient of an unsharded weight for itself, and may round it
    differently.
    """
    tables = [[step.gradients for step in ranks] for ranks in steps]
    tables += [[step.weights for step in ranks] for ranks in compiled_run[:-1]]
    assembled, groups = list(map(assemble, tables)), defaultdict(list)
    topology = plan.topology(1)
    firsts = {topology.place(rank): rank for rank in reversed(topology.data_groups[0])}
    for rank in sorted(firsts.values()):
        groups[tuple(tuple(seen_from(rank, copies).items()) for copies in assembled)].append(rank)
    return list(groups.values())


class _Stepper:
    """The plain model with the workload's optimizer, which follows the run's schedule."""

    def __init__(
        self, plan: Plan, steps: Steps, reading: int, *, exact: bool, widened: bool = False
    ) -> None:
        device = torch.device("cpu") if plan.reference_on_host else plan.claim_device()
        self.model = OneProcess(plan, device, exact=exact)
        self.notice = Notice16Bits()
        self._mode: AbstractContextManager[Any] = Widen16Bits() if widened else self.notice
        if any(one.element_size() < 4 for one in self.model.parameters.values()):
            self._mode = nullcontext()  # With 16-bit weights, any optimizer gives 16-bit results.
        with Widen16Bits() if widened else nullcontext():
            self._optimizer = plan.workload.optimizer(self.model.model.parameters())
        self.schedule = Schedule(self._optimizer, self.model.parameters, steps, reading)

    def step(self, number: int, ranks: Ranks, idle: set[str], rank: int) -> Step:
        self.schedule.apply(number)
        # An optimizer may compile a part of itself, which would hide that part from the mode.
        with torch.compiler.set_stance("force_eager"):
            return self.model.update(self._optimizer, ranks, idle, rank, self._mode)


@dataclass(frozen=True)
class _OptimizerReplay:
    """Checks each new weight against the workload's optimizer, given the gradients of `rank`."""

    plan: Plan
    steps: Steps
    leader: Steps
    idle: list[set[str]]
    rank: int
    reading: int

    def judge(self) -> Updates:
        found, has_16_bits = self._compare_whole_updates()
        if has_16_bits:
            # An optimizer that works on the bits of its 16-bit values cannot run in float64. The
            # comparisons that were made already then stand.
            with suppress(RuntimeError):
                return self._allow_for_16_bits(found)
        return found

    def _steppers(self, *, widened: bool) -> list[_Stepper]:
        """Return the reference and its calibration."""
        arguments = self.plan, self.steps, self.reading
        return [
            _Stepper(*arguments, exact=True, widened=widened),
            _Stepper(*arguments, exact=False),
        ]

    def _replay(self, steppers: list[_Stepper]) -> Iterator[tuple[int, Ranks, list[Step]]]:
        """Yield each step's number, what the ranks recorded, and what each stepper computed."""
        for number, ranks in enumerate(self.steps, start=1):
            report_status(f"update {number} of {len(self.steps)}")
            if number > 1:
                for one in steppers:
                    one.model.load(self.leader[number - 2], self.rank)
            computed = [
                one.step(number, ranks, self.idle[number - 1], self.rank) for one in steppers
            ]
            yield number, ranks, computed
            computed.clear()  # This frees the old weights before the next step copies its own.

    def _compare(self, number: int, ranks: Ranks, exact: Step, rounded: Step) -> Rows:
        wanted, others = (
            [step] * len(ranks) for step in (replace(exact, before=rounded.before), rounded)
        )
        topology = self.plan.topology(number)
        return compare_updates(
            ranks, Expected(number, topology, wanted, Precision(), 0.0, [others])
        )

    def _compare_whole_updates(self) -> tuple[Updates, bool]:
        """Return the comparisons, and whether the optimizer computed anything in 16 bits."""
        steppers, rows = self._steppers(widened=False), []
        schedule = steppers[0].schedule
        for number, ranks, computed in self._replay(steppers):
            rows += self._compare(number, ranks, *computed)
            if schedule.notes():
                rows += _lost_step(number, ranks, computed[1], self.rank)
        rows = [*schedule.faults(self.plan.loop.restart_after), *rows]
        return Updates(rows, schedule.notes()), any(one.notice.seen for one in steppers)

    def _allow_for_16_bits(self, whole: Updates) -> Updates:
        """Judge again the updates that 16-bit arithmetic reaches, unless they passed as a whole.

        The other parameters are compared among themselves, so that their tolerance stays narrow.
        """
        rows = [row for row in whole.rows if row.problem]
        gradients: dict[str, list[Whole]] = defaultdict(list)
        compared_along: set[str] = set()
        for number, ranks, computed in self._replay(self._steppers(widened=True)):
            exact, rounded = computed
            tables = rounded.before, exact.weights, rounded.weights
            before, *after = (seen_from(0, assemble([table])) for table in tables)
            for name, one in seen_from(self.rank, assemble([s.gradients for s in ranks])).items():
                if name in before and one.layout.shape == before[name].layout.shape and one.rms > 0:
                    gradients[name].append(one)
            replayed = Replayed(before, after[0], after[1], gradients)
            reached = replayed.reached()
            in_step = [row for row in whole.rows if row.step == number]
            doubtful = {row.name for row in in_step if row.failed or not row.judgeable}
            doubtful = (doubtful & reached) - {row.name for row in in_step if row.problem}
            rows += [row for row in in_step if row.name in reached - doubtful and not row.problem]
            have = assemble([step.weights for step in ranks])
            rows += compare_along_gradients(number, have, replayed, doubtful)
            others = [_without(reached, step) for step in ranks]
            narrow = self._compare(number, others, *(_without(reached, s) for s in computed))
            rows += [row for row in narrow if not row.problem]
            compared_along |= doubtful
        note = Remark(Note.LOW_PRECISION_OPTIMIZER, names=sorted(compared_along))
        return Updates(rows, [*whole.notes, note] if compared_along else whole.notes)


def _lost_step(number: int, ranks: Ranks, expected: Step, rank: int) -> Iterator[Comparison]:
    """Early in a warm-up, a whole update is within the tolerance. It must still move something."""
    have = seen_from(rank, assemble([step.weights for step in ranks]))
    moved: dict[str, int] = {}
    for name, record in expected.before.items():
        after, own = expected.weights[name].values, have[name].load() if name in have else None
        if own is None or not (record.values and after):
            continue
        before = record.values.load().cpu()
        if own.dtype != before.dtype or not torch.equal(own, before):
            return
        moved[name] = int((after.load().cpu() != before).sum())
    if sum(moved.values()) >= _LEAST_MOVED:
        name = max(moved, key=moved.__getitem__)
        yield Comparison(
            number, rank, "update", name, 0.0, FULL_PRECISION.floor, True, Problem.LOST
        )


def _without(names: Collection[str], step: Step) -> Step:
    def rest(table: Table) -> Table:
        return {name: record for name, record in table.items() if name not in names}

    return replace(step, weights=rest(step.weights), before=rest(step.before))
