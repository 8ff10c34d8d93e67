"""Walk the recorded steps beside the reference and the calibration, and compare every tensor.

Each step is recomputed from the weights that the subject had before it. Rounding therefore cannot
grow over steps, and those weights are themselves checked, as the update of the step before.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from ..launch.rank import report_status
from ..observe.flags import apply_flags, reduce_precision
from ..observe.store import Run, Step
from ..plan import Plan
from ..result import Comparison
from .measure import (
    FULL_PRECISION,
    LOW_PRECISION,
    Gauge,
    Limits,
    compare,
    compare_names,
    distance,
    floored_sizes,
    gauges,
    reference_sizes,
    rms,
)
from .replay import Computed, OneProcess
from .tensors import NO_GAUGE, Tensors, compare_ranks, compare_replicas, sizes_of

# An update smaller than this many roundings of its weight is measured against that many instead.
_WEIGHT_ROUNDINGS = 64


@dataclass
class Audit:
    subject: list[Comparison] = field(default_factory=list)
    control: list[Comparison] = field(default_factory=list)
    nudged_steps: list[int] = field(default_factory=list)
    has_signal: bool = False  # Some expected gradient is not zero.


def audit(plan: Plan) -> Audit:
    """Runs in a process of its own, after the ranks have gone."""
    device = plan.claim_device()
    subject, control = (
        Run(plan.scratch, name).steps(plan.stages) for name in ("subject", "control")
    )
    found = Audit()
    if subject:
        idle = _audit_gradients(plan, device, subject, control, found)
        for steps, rows in ((subject, found.subject), (control, found.control)):
            rows += _audit_updates(plan, device, steps[: len(idle)], subject, idle)
    return found


def _gauges(
    reference: Mapping[str, Tensor | None],
    calibrations: list[Mapping[str, Tensor | None]],
    limits: Limits,
    sized_by: Tensors | None = None,
) -> dict[str, Gauge]:
    present = {name: tensor for name, tensor in reference.items() if tensor is not None}
    rounding = {
        name: max(
            math.inf if (other := run.get(name)) is None else distance(other, tensor)
            for run in calibrations
        )
        for name, tensor in present.items()
    }
    sizes = reference_sizes({name: (rms(t), t.numel()) for name, t in present.items()}, limits)
    found = gauges(sizes, rounding, limits)
    return found if sized_by is None else _resized(found, sized_by, limits)


def _resized(found: dict[str, Gauge], tensors: Tensors, limits: Limits) -> dict[str, Gauge]:
    """The same allowances, for tensors of other sizes: dropout changes what is being measured."""
    uncalibrated = Gauge(0.0, limits.floor, judgeable=True)
    resized = {}
    for name, size in floored_sizes(sizes_of(tensors), limits).items():
        gauge = found.get(name, uncalibrated)
        resized[name] = replace(gauge, size=max(size, gauge.size))
    return resized


def _limits(plan: Plan, model: nn.Module, flags: dict[str, str]) -> Limits:
    """Low precision is bf16 autocast, or TF32 for a kind of layer that the model has."""
    reduced = reduce_precision(flags, model.modules())
    reduced |= any(parameter.element_size() < 4 for parameter in model.parameters())
    return LOW_PRECISION if reduced or plan.settings.precision == "bf16" else FULL_PRECISION


@dataclass(frozen=True)
class _Expectation:
    """What one step should have computed, and how closely."""

    number: int
    tp_size: int
    reference: Computed
    calibrations: list[Computed]
    limits: Limits
    largest_loss: float  # So far. A loss may pass through zero, or fall to rounding level.
    stand_in: list[Step] | None  # The control, where one process cannot compute the same thing.

    def losses(self, ranks: list[Step]) -> Iterator[Comparison]:
        rounding = max(
            abs(loss - exact)
            for calibration in self.calibrations
            for loss, exact in zip(calibration.losses, self.reference.losses, strict=True)
        )
        gauge = gauges({"loss": self.largest_loss}, {"loss": rounding}, self.limits)["loss"]
        expected = [loss for loss in self.reference.losses for _ in range(self.tp_size)]
        if self.stand_in:
            expected = [step.loss for step in self.stand_in]
        for rank, step in enumerate(ranks):
            pair = torch.tensor([step.loss, expected[rank]], dtype=torch.float64)
            yield compare(self.number, rank, "loss", "loss", pair[0], pair[1], gauge)

    def gradients(self, ranks: list[Step]) -> Iterator[Comparison]:
        exact = self.reference.gradients
        expected: list[Tensors] = [exact] * len(ranks)
        if self.stand_in:
            # A parameter that both runs lost must still count as missing.
            expected = [{**dict.fromkeys(exact), **step.gradients} for step in self.stand_in]
        calibrations: list[Mapping[str, Tensor | None]] = [c.gradients for c in self.calibrations]
        gauge = _gauges(exact, calibrations, self.limits, expected[0] if self.stand_in else None)
        actual: list[Tensors] = [step.gradients for step in ranks]
        return compare_ranks(self.number, "gradient", actual, expected, gauge)

    def buffers(self, ranks: list[Step], control: list[Step]) -> Iterator[Comparison]:
        for rank, (step, peer) in enumerate(zip(ranks, control, strict=True)):
            yield from compare_names(self.number, rank, "buffer", step.buffers, peer.buffers)
            calibrations = [_statistics(c.buffers[rank // self.tp_size]) for c in self.calibrations]
            exact = _statistics(self.reference.buffers[rank // self.tp_size])
            sized_by = {name: peer.buffers.get(name) for name in exact}
            gauge = _gauges(exact, calibrations, self.limits, sized_by)
            for name in (name for name in peer.buffers if name in step.buffers):
                if step.buffers[name] == peer.buffers[name]:  # Also a mask that holds -inf.
                    yield Comparison(self.number, rank, "buffer", name, 0.0, self.limits.floor)
                    continue
                have, want = step.buffers[name].load(), peer.buffers[name].load()
                yardstick = gauge.get(name, replace(NO_GAUGE, size=rms(want)))
                yield compare(self.number, rank, "buffer", name, have, want, yardstick)

    def of(self, ranks: list[Step], control: list[Step] | None = None) -> list[Comparison]:
        rows = [*self.losses(ranks), *self.gradients(ranks)]
        return rows + list(self.buffers(ranks, control)) if control else rows


def _statistics(buffers: Mapping[str, Tensor]) -> Mapping[str, Tensor | None]:
    """The buffers that rounding can touch: not counters, and not masks."""
    return {n: b for n, b in buffers.items() if b.is_floating_point() and bool(b.isfinite().all())}


def _replicas(number: int, ranks: list[Step]) -> Iterator[Comparison]:
    yield from compare_replicas(number, [step.gradients for step in ranks])
    yield from compare_replicas(number, [step.weights for step in ranks])


def _audit_gradients(
    plan: Plan,
    device: torch.device,
    subject: list[list[Step]],
    control: list[list[Step]],
    found: Audit,
) -> list[set[str]]:
    """Fills `found`. Returns, for each step, the parameters that should have had no gradient."""
    idle: list[set[str]] = []
    reference = OneProcess(plan, device, exact=True)
    calibration = OneProcess(plan, device, exact=False)
    if plan.loop.param_dtype:
        calibration.cast_parameters(plan.loop.param_dtype)
    largest_loss, before = 0.0, None
    for number, ranks in enumerate(subject, start=1):
        report_status(f"step {number} of {len(subject)}")
        peers = control[number - 1] if number <= len(control) else None
        if plan.random and not peers:
            break
        apply_flags(ranks[0].float32_flags, plan.settings.device)
        if before:
            reference.load(before[0].weights)
            calibration.load(before[0].weights)
        exact = reference.compute(number, before)
        largest_loss = max(largest_loss, *map(abs, exact.losses))
        found.has_signal |= any(g is not None and bool(g.any()) for g in exact.gradients.values())
        limits = _limits(plan, calibration.model, ranks[0].float32_flags)
        stand_in = peers if plan.random else None
        rounded, tp_size = [calibration.compute(number, before)], plan.settings.tp_size
        expect = _Expectation(number, tp_size, exact, rounded, limits, largest_loss, stand_in)
        rows = expect.of(ranks, peers)
        if _first_excess(rows, found.subject):
            # One calibration can miss a ReLU's kink that the subject's rounding happened to cross.
            nudged = [calibration.compute_nudged(number, before, sign) for sign in (1, -1)]
            wider = replace(expect, calibrations=expect.calibrations + nudged)
            retried = wider.of(ranks, peers)
            if not any(row.failed for row in retried):
                expect, rows = wider, retried
                found.nudged_steps.append(number)
            del nudged, wider
        found.subject += [*rows, *_replicas(number, ranks)]
        if peers:
            found.control += [*([] if plan.random else expect.of(peers)), *_replicas(number, peers)]
        expected: Tensors = stand_in[0].gradients if stand_in else exact.gradients
        idle.append({name for name, gradient in expected.items() if gradient is None})
        before = ranks
        del exact, rounded, expect, expected
    return idle


def _first_excess(rows: list[Comparison], earlier: list[Comparison]) -> bool:
    return any(row.failed for row in rows) and not any(row.failed for row in earlier)


def _audit_updates(
    plan: Plan,
    device: torch.device,
    steps: list[list[Step]],
    subject: list[list[Step]],
    idle: list[set[str]],
) -> Iterator[Comparison]:
    """Is each new weight what the workload's optimizer makes of the run's own gradients?"""
    reference, calibration = (OneProcess(plan, device, exact=exact) for exact in (True, False))
    models = [(m, plan.workload.optimizer(m.model.parameters())) for m in (reference, calibration)]
    for number, ranks in enumerate(steps, start=1):
        report_status(f"update {number} of {len(steps)}")
        if number > 1:
            for model, _ in models:
                model.load(subject[number - 2][0].weights)
        start = {name: weight.detach().clone() for name, weight in calibration.parameters.items()}
        for model, optimizer in models:
            model.update(optimizer, ranks[0], idle[number - 1])
        exact, rounded = reference.parameters, calibration.parameters
        moves = {name: (distance(start[name], w), w.numel()) for name, w in exact.items()}
        sizes = floored_sizes(moves, FULL_PRECISION)
        for name, weight in start.items():
            if weight.is_floating_point():
                resolution = torch.finfo(weight.dtype).eps * rms(weight)
                sizes[name] = max(sizes[name], _WEIGHT_ROUNDINGS * resolution)
        del start
        rounding = {name: distance(rounded[name], weight) for name, weight in exact.items()}
        gauge = gauges(sizes, rounding, FULL_PRECISION)
        actual: list[Tensors] = [step.weights for step in ranks]
        for row in compare_ranks(number, "update", actual, [exact] * len(ranks), gauge):
            yield replace(row, scale=None)  # A factor of the weight says nothing of its update.
