"""Telling a real difference from one that other dropout masks caused."""

from dataclasses import replace

from ..core.formats.results import Note, Obstacle, Remark
from ..instrument.changes import DrawLikeEager, FixedDropoutMasks
from ..judge.runs import compare_runs, differs_more_than_masks
from ..judge.tolerances import against_eager
from .asking import Compared
from .comparison import compare


def with_equal_masks(compared: Compared) -> Compared:
    """If a script's runs may have drawn other masks, repeat both with masks that are not random."""
    check, obstacle = compared.pair.check, compared.evidence.obstacle
    if not (check.is_script and obstacle and obstacle.kind is Obstacle.OTHER_RANDOM_NUMBERS):
        return compared
    compiled = check.compiled.changed(FixedDropoutMasks(), DrawLikeEager(from_the_start=True))
    check = check.with_compiled(compiled).with_eager(check.eager.changed(FixedDropoutMasks()))
    pair = check.baseline.record(check)
    fixed = compare(replace(pair, notes=[*pair.notes, Remark(Note.DROPOUT_OFF)]))
    if fixed.decision.verdict != "pass":
        return fixed
    # The fault may be in the compiled dropout itself, which the second pair did not use.
    assert compared.pair.eager is not None and pair.eager is not None
    have, want = compared.pair.compiled.steps[:1], compared.pair.eager.steps[:1]
    if not differs_more_than_masks(have[0], want[0], pair.eager.steps[0]):
        return fixed
    rows = compare_runs(have, want, against_eager(have))
    return replace(compared, numbers=replace(compared.numbers, comparisons=rows, obstacle=None))
