"""Comparing a whole run with the eager run, for jobs that have no one-process reference."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..core.formats.results import Comparison, Note, Obstacle, Remark
from ..core.observations import AFTER_THE_LAST_STEP
from ..core.recording import Event, Recording, Step
from ..core.topology import Topology
from .assemble import assemble, seen_from
from .calls import compare_calls
from .compare import Expected, Ranks, Steps, compare_step, compare_updates, reached_by_low_precision
from .factor import common_factors
from .measure import pooled_rms
from .rows import WrongRows
from .tolerances import MARGIN, Precision, floored_sizes, gap, makes_kernels, sizes_of


@dataclass(frozen=True)
class Alignment:
    steps: int  # How many both runs took on the same batches.
    remark: Remark | None = None  # Why the steps do not all line up, as an Obstacle or a Note.


def align(compiled_run: Recording, eager_run: Recording) -> Alignment:
    """Find how many steps of the two runs can be compared with each other."""
    for done, (have, want) in enumerate(zip(compiled_run.steps, eager_run.steps, strict=False)):
        if [s.weights.keys() for s in have] != [s.weights.keys() for s in want]:
            return Alignment(done, Remark(Obstacle.OTHER_PARAMETERS, step=done + 1))
        if [s.backward_passes for s in have] != [s.backward_passes for s in want]:
            kind = Note.STEPS_LEFT_OUT if done else Obstacle.SKIPPED_STEP
            return Alignment(done, Remark(kind, step=done + 1))
        update_is_16_bit = any(step.conditions.low_precision_update for step in have)
        # The rounding of such an update stays in the weights, which cannot be restored from
        # projections.
        if update_is_16_bit and Event.PROJECTED in compiled_run.events:
            return Alignment(done + 1, Remark(Note.ONE_UPDATE, step=done + 1))
    compiled, eager = len(compiled_run.steps), len(eager_run.steps)
    if not (compiled and eager):
        where = " in one of the runs" if compiled or eager else ""
        return Alignment(0, Remark(Obstacle.NO_STEP, where=where))
    if compiled != eager:
        return Alignment(
            min(compiled, eager), Remark(Obstacle.UNEQUAL_STEPS, compiled=compiled, eager=eager)
        )
    return Alignment(eager)


def with_next_calls(run: Recording, steps: int) -> Recording:
    """Add the calls of the first step that is not compared to the step before it.

    One of those calls may be why the two runs went different ways, as a loss that is NaN can be.
    """
    if not 0 < steps < len(run.steps):
        return run
    last = [
        replace(
            step,
            calls={
                **step.calls,
                **{key + AFTER_THE_LAST_STEP: one for key, one in later.calls.items()},
            },
        )
        for step, later in zip(run.steps[steps - 1], run.steps[steps], strict=True)
    ]
    return replace(run, steps=[*run.steps[: steps - 1], last, *run.steps[steps:]])


def first_steps(run: Steps, asked: int) -> int:
    """Return how many steps the run took until its busiest optimizer went past `asked`."""
    updates = Counter[str]()
    for done, ranks in enumerate(run):
        updates.update(ranks[0].weights.keys())
        if max(updates.values(), default=0) > asked:
            return done
    return len(run)


def _loss_scale(ranks: Ranks) -> float:
    """Estimate how far the loss moves for a relative change of the weights.

    This gives a size to a loss that starts at zero, as a policy loss can.
    """
    gradients, weights = (
        sizes_of(seen_from(0, assemble([getattr(step, table) for step in ranks]))).values()
        for table in ("gradients", "weights")
    )
    return pooled_rms(gradients) * math.sqrt(sum(n for _, n in gradients)) * pooled_rms(weights)


def _expectations(
    eager_run: Steps, precision: Precision, rounded: Sequence[Steps] = ()
) -> Iterator[Expected]:
    size = _loss_scale(eager_run[0])
    for index, ranks in enumerate(eager_run):
        size = max([size, *(abs(s.loss) for s in ranks if s.loss and math.isfinite(s.loss))])
        others = [steps[index] for steps in rounded if index < len(steps)]
        yield Expected(index + 1, Topology(len(ranks)), ranks, precision, size, others)


def compare_runs(
    run: Steps, eager_run: Steps, precision: Precision, rounded: Sequence[Steps] = ()
) -> list[Comparison]:
    """Compare every step of `run` with the eager run.

    `rounded` holds repetitions of the eager run with different rounding, which widen the tolerance.
    """
    rows: list[Comparison] = []
    wrong_rows = WrongRows()
    for ranks, expected in zip(run, _expectations(eager_run, precision, rounded), strict=False):
        uncalibrated = Expected(expected.number, expected.topology, expected.ranks, precision, 0.0)
        rows += (_widen_for_16_bit_buffer(row, expected) for row in compare_step(ranks, expected))
        rows += compare_updates(ranks, uncalibrated)
        wrong_rows.add_step(expected.number, ranks, expected.ranks, expected.rounded, precision)
    return [
        *common_factors(run, eager_run, precision, rounded),
        *common_factors(
            _unclipped(run), _unclipped(eager_run), precision, [*map(_unclipped, rounded)]
        ),
        *(_capped(row, precision) for row in rows),
        *wrong_rows.findings(),
        *compare_calls(run, eager_run, rounded),
    ]


def _unclipped(run: Steps) -> Steps:
    return [[Step(gradients=step.unclipped) for step in ranks] for ranks in run]


def _widen_for_16_bit_buffer(row: Comparison, expected: Expected) -> Comparison:
    """Widen the tolerance of a 16-bit buffer, such as a running mean.

    Such a buffer accumulates two roundings in each pass, whatever noise was measured.
    """
    record, low = expected.ranks[row.rank].buffers.get(row.name), expected.precision.low
    if (
        row.kind == "buffer"
        and record
        and record.values
        and row.name in expected.precision.low_names
    ):
        passes = max(row.step, expected.ranks[row.rank].backward_passes)
        roundings = 2 * passes * low.floor if record.values.dtype.itemsize == 2 else 0.0
        return replace(row, allowance=max(row.allowance, min(low.cap, roundings)))
    return row


def _capped(row: Comparison, precision: Precision) -> Comparison:
    """Lower a tolerance that exceeds the cap to the cap, if the error is within the cap.

    The low-precision tensor then passes, however far rounding could have moved it.
    """
    cap = precision.low.cap
    within = row.name in precision.low_names and row.error <= cap < row.allowance < math.inf
    return replace(row, allowance=cap, judgeable=True) if within else row


def low_precision_names(perturbed: Steps, eager_run: Steps, precision: Precision) -> frozenset[str]:
    """Name the tensors that are stored in low precision, or that low precision affects.

    `perturbed` is the eager run with every 16-bit value moved by a rounding error.
    """
    pairs = zip(perturbed, _expectations(eager_run, precision), strict=False)
    steps = (step for ranks in eager_run for step in ranks)
    held = (item for step in steps for item in [*step.weights.items(), *step.buffers.items()])
    types = ((name, record.values.dtype) for name, record in held if record.values)
    low = frozenset(name for name, dtype in types if dtype.is_floating_point and dtype.itemsize < 4)
    return low.union(*(reached_by_low_precision(*pair) for pair in pairs))


def first_unequal_start(run: Steps, eager_run: Steps, precision: Precision) -> str | None:
    """Name the first parameter whose initial values differ between the two runs, if any does."""
    tables = [assemble([step.before for step in steps[0]]) for steps in (run, eager_run)]
    for rank in range(len(run[0])):
        have, want = (seen_from(rank, table) for table in tables)
        if have != want:
            for name, size in floored_sizes(sizes_of(want), precision).items():
                if gap(have.get(name), want[name]) > precision.of(name).floor * size:
                    return name
    return None


def same_forward(have: Ranks, want: Ranks, precision: Precision) -> bool:
    """Return whether the losses agree closely.

    The tolerance is tight because a different dropout mask may move the loss very little.
    """
    low = 1e-3 if makes_kernels([have]) else 2e-4
    tolerance = low if "loss" in precision.low_names else precision.full.floor / 50
    losses = [(a.loss, b.loss) for a, b in zip(have, want, strict=True) if b.loss is not None]
    return bool(losses) and all(math.isclose(a or 0, b or 0, rel_tol=tolerance) for a, b in losses)


def differs_more_than_masks(have: Ranks, want: Ranks, other_masks: Ranks) -> bool:
    """Return whether `have` is far further from `want` than other dropout masks take that run."""
    own, expected, other = (
        seen_from(0, assemble([step.gradients for step in ranks]))
        for ranks in (have, want, other_masks)
    )
    distance, chance = (
        pooled_rms((gap(run.get(name), one), one.numel) for name, one in expected.items())
        for run in (own, other)
    )
    return distance > MARGIN * chance > 0


def replaced_numpy(have: Ranks, want: Ranks) -> bool:
    """Whether compiled code drew from torch's generator where eager drew from NumPy's."""
    pairs = ((a.conditions, b.conditions) for a, b in zip(have, want, strict=True))
    return any(own.drew_random and own.numpy_state != eager.numpy_state for own, eager in pairs)


def may_draw_other_numbers(have: Ranks, want: Ranks) -> bool:
    """Return whether the compiled run may have used other random numbers than the eager run.

    Inductor may lay a tensor out differently, so that the same numbers give another dropout mask:
    https://github.com/pytorch/pytorch/issues/148061. That case can go once Inductor's masks match
    eager's in every supported torch.
    """
    drew = any(step.conditions.drew_random for step in have)
    return replaced_numpy(have, want) or (drew and makes_kernels([have]))
