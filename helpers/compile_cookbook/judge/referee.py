"""Letting a run in a higher precision decide, where 16-bit results differ between the two runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..core.formats.results import Comparison
from .compare import Steps
from .runs import compare_runs
from .tolerances import Precision

# Gradients have a calibrated tolerance besides. For an update this is the only one, and the errors
# of two correct runs are equal only on average.
_UPDATE_MARGIN = 1.5
_HOPELESS = 0.6  # If eager is this far from the referee, a lost update would pass too.


def refereed(
    rows: Sequence[Comparison], run: Steps, eager_run: Steps, referee: Steps, precision: Precision
) -> list[Comparison]:
    """Clear each failure in `rows` in which `run` is no further from `referee` than eager is."""
    # With the same conditions, the errors of both runs are relative to the same sizes.
    eager_run = [
        [replace(want, conditions=have.conditions) for have, want in zip(*pair, strict=True)]
        for pair in zip(run, eager_run, strict=False)
    ]
    own = {
        (row.step, row.rank, row.kind, row.name): row
        for row in sorted(compare_runs(run, referee, precision), key=lambda row: row.ratio)
    }
    noise = defaultdict[tuple[str, str], float](float)
    for row in compare_runs(eager_run, referee, precision):
        noise[row.kind, row.name] = max(noise[row.kind, row.name], row.error)

    def decide(row: Comparison) -> Comparison:
        distance, eagers = (
            own.get((row.step, row.rank, row.kind, row.name)),
            noise[row.kind, row.name],
        )
        # Rounding explains neither a missing tensor nor a factor.
        if not row.failed or row.problem or row.scale is not None:
            return row
        margin = _UPDATE_MARGIN if row.kind == "update" else 1.0
        if (
            not distance
            or distance.problem
            or not distance.judgeable
            or distance.error > margin * eagers
        ):
            return row
        allowance = max(row.error, (1 + margin) * eagers)
        if eagers <= _HOPELESS:
            return replace(row, allowance=allowance, judgeable=True)
        # Muon turns the rounding in a gradient of low rank into most of its update, in any run.
        return replace(row, allowance=allowance, judgeable=row.kind == "update", has_signal=False)

    return list(map(decide, rows))
