"""Comparing a recipe's recorded steps with the one-process reference, one step at a time.

Each step is recomputed from the weights that the compiled run had before it, so rounding errors
cannot grow over the steps. Those weights are checked too, as the update of the step before.
"""

from dataclasses import dataclass, field, replace

import torch

from ..core.formats.results import Comparison, Remark
from ..core.recording import Step, Table
from ..core.store import Store
from ..instrument.flags import apply_flags
from ..judge.assemble import assemble
from ..judge.compare import (
    Expected,
    Ranks,
    compare_step,
    has_signal,
    reached_by_low_precision,
)
from ..judge.decide import first_finding
from ..judge.rows import WrongRows
from ..judge.tolerances import Precision
from ..launch.in_rank.main import report_status
from ..workloads.plan import Plan
from .replay import OneProcess
from .updates import replay_updates

Steps = list[list[Step]]
_MOST_KEPT_ELEMENTS = 20_000_000


@dataclass
class Replay:
    """What came of computing a recipe's steps again, in one process."""

    # The model draws random numbers, so the expected values came from the eager run.
    against_eager: bool = False
    compiled: list[Comparison] = field(default_factory=list)
    eager: list[Comparison] = field(default_factory=list)
    precisions: list[Precision] = field(default_factory=list)  # One for each step.
    nudged_steps: list[int] = field(default_factory=list)
    update_notes: list[Remark] = field(default_factory=list)  # How the updates were judged.
    has_signal: bool = False  # Some expected gradient is not zero.
    # For each step, the parameters that should have no gradient.
    idle: list[set[str]] = field(default_factory=list)
    # From the first wrong step on, what was expected is kept for an eager run that comes later.
    # Only that one step is kept of a large model, since a step takes three times the model's size.
    kept: list[Expected] = field(default_factory=list)


def replay(plan: Plan, compiled: Steps, eager: Steps, store: Store, *, may_draw: bool) -> Replay:
    """Recompute the recorded steps in one process, and compare both runs with the result.

    `eager` is empty if that run has not been made. With `may_draw`, a wrong loss may only mean that
    one process drew other random numbers than the ranks, so the comparison starts again with the
    eager run as the expectation.
    """
    device = plan.claim_device()
    found = _replay_gradients(plan, device, compiled, eager, store, stop_at_wrong_loss=may_draw)
    if found is None:
        found = _replay_gradients(replace(plan, random=True), device, compiled, eager, store)
    assert found is not None
    updates = replay_updates(plan, compiled, compiled, found.idle)
    found.compiled += updates.rows
    found.update_notes = updates.notes
    found.eager += replay_updates(plan, eager, compiled, found.idle).rows
    return found


def compare_with_kept_steps(eager: Steps, found: Replay) -> list[Comparison]:
    """Compare an eager run that was made after the replay with the steps that the replay kept."""
    kept = (expected for expected in found.kept if expected.number <= len(eager))
    return [row for one in kept for row in compare_step(eager[one.number - 1], one, buffers=False)]


def _on_disk(expected: Expected, store: Store) -> Expected:
    """Move the expected gradients to disk, to free their memory."""
    tables: dict[int, Table] = {}  # All ranks share one table of gradients.

    def stored(ranks: Ranks) -> Ranks:
        for step in (step for step in ranks if id(step.gradients) not in tables):
            tables[id(step.gradients)] = {
                name: replace(one, values=one.values and store.put_tensor(one.values.load()))
                for name, one in step.gradients.items()
            }
        return [Step(s.loss, tables[id(s.gradients)], unclipped=s.unclipped) for s in ranks]

    exact = stored(expected.ranks)
    return replace(expected, ranks=exact, baseline=exact, rounded=[*map(stored, expected.rounded)])


def _precision(plan: Plan, step: Step, calibration: OneProcess, expected: Expected) -> Precision:
    """Decide which tensors of this step get the low-precision tolerance."""
    if plan.settings.precision == "bf16" or plan.loop.param_dtype or step.conditions.tf32:
        return Precision(all_low=True)
    if any(parameter.element_size() < 4 for parameter in calibration.parameters.values()):
        reached = reached_by_low_precision(expected.rounded[0], expected)
        return Precision(low_names=reached | {"loss"} if reached else reached)
    return Precision()


def _with_eager_run(expected: Expected, eager_run: list[Step], random: bool) -> Expected:
    """Take from the eager run the expected values that one process cannot compute.

    Those are the buffers, which may rightly differ between ranks. If the model is `random` they are
    all values, because one process cannot draw the ranks' dropout masks.
    """
    pairs = zip(expected.ranks, eager_run, strict=True)
    ranks = eager_run if random else [replace(own, buffers=peer.buffers) for own, peer in pairs]
    return replace(expected, ranks=ranks)


def _replay_gradients(
    plan: Plan,
    device: torch.device,
    compiled_run: Steps,
    eager_run: Steps,
    store: Store,
    *,
    stop_at_wrong_loss: bool = False,
) -> Replay | None:
    """Compare the losses, gradients and buffers of every step.

    With `stop_at_wrong_loss`, return None if the first failure is a loss.
    """
    if plan.random:
        compiled_run, stop_at_wrong_loss = compiled_run[: len(eager_run)], False
    reference = OneProcess(
        plan, torch.device("cpu") if plan.reference_on_host else device, exact=True
    )
    calibration = OneProcess(plan, device, exact=False)
    if plan.loop.param_dtype:
        calibration.cast_parameters(plan.loop.param_dtype)
    found, loss_size, previous = Replay(against_eager=plan.random), 0.0, None
    wrong_rows = WrongRows()
    for number, ranks in enumerate(compiled_run, start=1):
        report_status(f"step {number} of {len(compiled_run)}")
        apply_flags(ranks[0].conditions.float32_flags, plan.settings.device)
        if previous:
            reference.load(previous)
            calibration.load(previous)
        exact, rounded = (model.compute(number, previous) for model in (reference, calibration))
        loss_size = max(loss_size, *(abs(step.loss or 0) for step in exact))
        found.has_signal |= has_signal(exact[:1])
        plain = Expected(
            number, plan.topology(number), exact, Precision(), loss_size, [rounded], exact
        )
        plain = replace(plain, precision=_precision(plan, ranks[0], calibration, plain))
        peers = eager_run[number - 1] if number <= len(eager_run) else None
        expected = _with_eager_run(plain, peers, plan.random) if peers else plain
        rows = compare_step(ranks, expected, buffers=bool(peers))
        if first_finding(rows) and not (first_finding(found.compiled) or plan.stateful):
            # The compiled run's rounding may have crossed a ReLU's kink that the calibration did
            # not cross.
            nudged = (calibration.compute_nudged(number, previous, sign) for sign in (1, -1))
            wider = replace(expected, rounded=[rounded, *nudged])
            if not first_finding(retried := compare_step(ranks, wider, buffers=bool(peers))):
                expected, rows = wider, retried
                found.nudged_steps.append(number)
            del wider
        found.compiled += rows
        if not plan.random:
            wrong_rows.add_step(number, ranks, expected.ranks, expected.rounded, expected.precision)
        found.precisions.append(plain.precision)
        culprit = first_finding(found.compiled)
        if stop_at_wrong_loss and culprit and culprit.kind == "loss":
            return None
        if peers and not plan.random:
            found.eager += compare_step(peers, expected, buffers=False)
        has_room = plan.model_size * len(found.kept) < _MOST_KEPT_ELEMENTS
        if culprit and not eager_run and has_room:
            found.kept.append(_on_disk(expected, store))
        wanted = assemble([step.gradients for step in expected.ranks])
        found.idle.append({name for name, copies in wanted.items() if copies[0].dtype is None})
        previous = ranks
        del exact, rounded, plain, expected, wanted  # Free them before the next step is computed.
    if not first_finding(found.compiled):
        found.compiled += wrong_rows.findings()
    return found
