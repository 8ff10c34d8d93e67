"""Comparing a recipe with one process that computes the same steps in float64."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...core.formats.results import Comparison, Failure, Note, Obstacle, Question, Remark
from ...core.recording import Recording
from ...core.spec import RunSpec
from ...core.store import Store
from ...instrument.changes import Inspect, NudgeWeights
from ...judge.decide import first_finding
from ...judge.runs import replaced_numpy, same_forward
from ...judge.tolerances import against_eager
from ...reference import compare as reference
from ...reference.compare import Replay
from ...reference.updates import replay_updates
from ...workloads.plan import Plan
from ..asking import Answer, Check, Pair, ReplicaRules, stopped_early
from ..questions.replicas import compare_all_steps

# It calls a function in a new process, and returns that function's value or its failure.
InOneProcess = Callable[[str, Callable[[], Any]], Any]


@dataclass(frozen=True)
class OneProcessBaseline:
    """The replay in float64 is made once for each compiled run.

    The eager run is made first if the replay needs it, and otherwise only to say whose fault a
    wrong result is.
    """

    plan: Plan
    in_one_process: InOneProcess
    replays: dict[RunSpec, Replay | Failure]
    has_buffers: bool = False
    may_draw: bool = False  # The model draws from Python's or NumPy's generator, or keeps state.

    def record(self, check: Check) -> Pair:
        compiled = check.runs.get(check.compiled)
        if compiled.timed_out:
            return Pair(check, compiled, None)
        pair = Pair(check, compiled, None) if compiled.failures else self.pair(check)
        if pair.eager is None and (compiled.failures or self._is_wrong(pair)):
            return _with_eager_run(pair)
        return pair

    def pair(self, check: Check) -> Pair:
        compiled, stages = check.runs.get(check.compiled), self.plan.stages
        ranks = range(len(compiled.ranks))
        steps = [sum(len(s.steps) for s in stages if rank < s.world_size) for rank in ranks]
        pair = Pair(check, compiled, None, steps)
        return _with_eager_run(pair) if self._needs_eager_run(compiled) else pair

    def replica_rules(self, pair: Pair) -> ReplicaRules:
        replay = self._replay(pair)
        return ReplicaRules(replay.precisions if isinstance(replay, Replay) else ())

    def compare(self, pair: Pair, *, wrong_anyway: bool) -> Answer:
        if pair.compiled.failures:
            return stopped_early(_question(self.plan.random))
        if isinstance(replay := self._replay(pair), Failure):
            obstacle = Remark(Obstacle.REFERENCE_FAILED, failure=replay)
            return Answer(_question(self.plan.random), obstacle=obstacle)
        notes = [Remark(Note.RANDOM_MODEL)] if replay.against_eager else []
        if replay.nudged_steps:
            notes.append(Remark(Note.WIDER_TOLERANCE, steps=replay.nudged_steps))
        answer = Answer(
            _question(replay.against_eager),
            comparisons=replay.compiled,
            eager_comparisons=self._eager_comparisons(pair, replay),
            obstacle=self._obstacle(pair.compiled, replay),
            notes=[*notes, *replay.update_notes],
        )
        culprit = first_finding(replay.compiled)
        if not (culprit and pair.eager and culprit.step <= len(pair.eager.steps)):
            return answer
        have, want = (run.steps[culprit.step - 1] for run in (pair.compiled, pair.eager))
        if replay.against_eager and culprit.kind == "loss" and replaced_numpy(have, want):
            return replace(answer, comparisons=(), obstacle=Remark(Obstacle.OTHER_RANDOM_NUMBERS))
        return replace(answer, same_forward=same_forward(have, want, against_eager([have])))

    def _needs_eager_run(self, compiled: Recording) -> bool:
        """One process cannot draw the ranks' random numbers, or keep each rank's own buffers."""
        has_buffers = any(step.buffers for ranks in compiled.steps for step in ranks)
        return self.plan.random or self.may_draw or self.has_buffers or has_buffers

    def _is_wrong(self, pair: Pair) -> bool:
        if isinstance(replay := self._replay(pair), Failure):
            return False
        replicas = compare_all_steps(pair.compiled.steps, self.replica_rules(pair))
        return first_finding([*replay.compiled, *replicas]) is not None

    def _replay(self, pair: Pair) -> Replay | Failure:
        if (spec := pair.check.compiled) not in self.replays:
            eager, store = (
                pair.eager.steps if pair.eager else [],
                Store(self.plan.scratch, "replay"),
            )
            arguments = self.plan, pair.compiled.steps, eager, store
            task = partial(reference.replay, *arguments, may_draw=self.may_draw)
            self.replays[spec] = replay = self.in_one_process("the reference", task)
            if spec.get(NudgeWeights) and isinstance(replay, Replay):
                for rows in (replay.compiled, replay.eager):  # The first update includes the nudge.
                    rows[:] = [row for row in rows if (row.step, row.kind) != (1, "update")]
        return self.replays[spec]

    def _eager_comparisons(self, pair: Pair, replay: Replay) -> list[Comparison]:
        if pair.eager is None or self._needs_eager_run(pair.compiled):
            return replay.eager
        rows = reference.compare_with_kept_steps(pair.eager.steps, replay)
        culprit = first_finding(replay.compiled)
        if culprit and culprit.kind == "update":  # This replays the optimizer, and not the model.
            arguments = self.plan, pair.eager.steps, pair.compiled.steps, replay.idle
            updates = self.in_one_process("the updates", partial(replay_updates, *arguments))
            rows += [] if isinstance(updates, Failure) else updates.rows
        return rows

    def _obstacle(self, compiled: Recording, replay: Replay) -> Remark | None:
        for number, found in enumerate(compiled.steps, start=1):
            groups = self.plan.topology(number).data_groups
            if any(all(found[rank].loss is None for rank in group) for group in groups):
                return Remark(Obstacle.NO_LOSS)
        return Remark(Obstacle.NO_GRADIENTS) if replay.compiled and not replay.has_signal else None


def _question(against_eager: bool) -> Question:
    return Question.MATCHES_EAGER if against_eager else Question.MATCHES_ONE_PROCESS


def _with_eager_run(pair: Pair) -> Pair:
    check, eager = pair.check, pair.check.runs.get(pair.check.eager)
    if eager.failures and not (eager.timed_out or pair.compiled.failures):
        # The inspection's hooks are the only other difference between the two runs.
        check = check.with_eager(check.eager.without(Inspect))
        eager = check.runs.get(check.eager)
    return replace(pair, check=check, eager=eager)
