"""Further runs for the compiled code that the two main runs left untested."""

from dataclasses import replace

from ..core.formats.results import Note, Remark
from ..core.spec import RankChange, RunSpec
from ..instrument.changes import (
    GoFurther,
    NudgeWeights,
    RaiseLearningRate,
    RecordToStep,
    RunUntilSettled,
)
from ..judge import coverage
from .asking import Compared, Pair
from .comparison import compare
from .questions import matches_baseline


def with_later_graphs(compared: Compared) -> Compared:
    """Record both runs for longer, if a graph was compiled after the steps that were compared."""
    pair, check = compared.pair, compared.pair.check
    last = max((one.last_graph_step for one in pair.compiled.compilations), default=0)
    all_were_compared = max(pair.steps, default=0) == len(pair.compiled.steps)
    if (
        compared.decision.verdict != "pass"
        or last <= len(pair.compiled.steps)
        or not all_were_compared
    ):
        return compared

    def longer(spec: RunSpec) -> RunSpec:
        return replace(spec, label=f"{spec.label}, to step {last}").changed(RecordToStep(last))

    check = check.with_compiled(longer(check.compiled)).with_eager(longer(check.eager))
    again = check.baseline.record(check)
    found = compare(replace(again, notes=[*pair.notes, *again.notes]))
    return compared if found.decision.verdict == "inconclusive" else found


def _numbers_of(pair: Pair, main: Compared) -> Compared:
    """Compare the pair with its baseline. The main runs have shown that the replicas agree."""
    return Compared(pair, matches_baseline.ask(pair, wrong_anyway=False), main.replicas)


def with_nudged_weights(compared: Compared) -> Compared:
    """Test the gradients that zero weights hid, and the updates that a tiny learning rate hid.

    If the further pair of runs finds a fault, the result is about that pair.
    """
    if compared.decision.verdict != "pass":
        return compared
    check, rows = compared.pair.check, compared.numbers.comparisons
    steps = compared.pair.compiled.steps[: max(compared.pair.steps)]
    changes: list[RankChange] = []
    # The gradient of a bias before a softmax or a BatchNorm is zero for any weights.
    hidden = any(not name.endswith("bias") for name in coverage.gradients(steps, rows).too_small)
    if hidden and coverage.has_weights_near_zero(steps):
        changes.append(NudgeWeights())
    if check.is_script and coverage.updates_are_too_small(steps, rows):
        changes.append(RaiseLearningRate())
    if not changes:
        return compared

    def nudged(spec: RunSpec) -> RunSpec:
        short = spec.without(GoFurther, RunUntilSettled).changed(*changes, RecordToStep(2))
        return replace(short, label=f"{spec.label}, nudged")

    check = check.with_compiled(nudged(check.compiled))
    check = check.with_eager(nudged(check.eager))
    found, note = (
        _numbers_of(check.baseline.record(check), compared),
        Remark(Note.NUDGED, weights=NudgeWeights() in changes),
    )
    if found.decision.verdict == "mismatch":
        return replace(found, pair=replace(found.pair, notes=[*found.pair.notes, note]))
    if found.numbers.obstacle or not found.numbers.comparisons:
        return compared
    notes = [*compared.numbers.notes, note]
    numbers = replace(compared.numbers, nudged_comparisons=found.numbers.comparisons, notes=notes)
    return replace(compared, numbers=numbers)
