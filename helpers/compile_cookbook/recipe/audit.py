"""Walking the recorded steps beside the reference, one step at a time, for the judge to compare.

Each step is recomputed from the weights that the subject had before it. Rounding therefore cannot
grow over steps, and those weights are themselves checked, as the update of the step before.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from ..core.recording import Step
from ..core.results import Comparison
from ..judge.allowance import Precision
from ..judge.assemble import assemble
from ..judge.compare import (
    Expected,
    compare_step,
    compare_updates,
    has_signal,
    reached_by_low_precision,
)
from ..judge.decide import first_finding
from ..judge.replicas import compare_replicas
from ..launch.rank import report_status
from ..observe.flags import apply_flags
from ..reference.replay import OneProcess
from ..workloads.plan import Plan

Steps = list[list[Step]]


@dataclass
class Audit:
    subject: list[Comparison] = field(default_factory=list)
    control: list[Comparison] = field(default_factory=list)
    nudged_steps: list[int] = field(default_factory=list)
    has_signal: bool = False  # Some expected gradient is not zero.
    idle: list[set[str]] = field(default_factory=list)  # For each step, who has no gradient.


def audit(plan: Plan, subject: Steps, control: Steps) -> Audit:
    """`control` is empty if it was not run."""
    device = plan.claim_device()
    found = _audit_gradients(
        plan, device, subject[: len(control)] if plan.random else subject, control
    )
    for steps, rows in ((subject, found.subject), (control, found.control)):
        if steps := steps[: len(found.idle)]:
            rows += _audit_updates(plan, device, steps, subject, found.idle)
    return found


def _precision(plan: Plan, step: Step, calibration: OneProcess, expected: Expected) -> Precision:
    if plan.settings.precision == "bf16" or plan.loop.param_dtype or step.conditions.tf32:
        return Precision(all_low=True)
    if any(parameter.element_size() < 4 for parameter in calibration.parameters.values()):
        reached = reached_by_low_precision(expected.rounded[0], expected)
        return Precision(low_names=reached | {"loss"} if reached else reached)
    return Precision()


def _with_control(expected: Expected, control: list[Step], random: bool) -> Expected:
    """Buffers may rightly differ between ranks, and one process cannot draw the ranks' masks."""
    pairs = zip(expected.ranks, control, strict=True)
    ranks = control if random else [replace(own, buffers=peer.buffers) for own, peer in pairs]
    return replace(expected, ranks=ranks)


def _audit_gradients(plan: Plan, device: torch.device, subject: Steps, control: Steps) -> Audit:
    reference, calibration = (OneProcess(plan, device, exact=exact) for exact in (True, False))
    if plan.loop.param_dtype:
        calibration.cast_parameters(plan.loop.param_dtype)
    found, loss_size, previous = Audit(), 0.0, None
    for number, ranks in enumerate(subject, start=1):
        report_status(f"step {number} of {len(subject)}")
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
        peers = control[number - 1] if number <= len(control) else None
        expected = _with_control(plain, peers, plan.random) if peers else plain
        rows = compare_step(ranks, expected, buffers=bool(peers))
        if first_finding(rows) and not (first_finding(found.subject) or plan.stateful):
            # One calibration can miss a ReLU's kink that the subject's rounding happened to cross.
            nudged = (calibration.compute_nudged(number, previous, sign) for sign in (1, -1))
            wider = replace(expected, rounded=[rounded, *nudged])
            if not first_finding(retried := compare_step(ranks, wider, buffers=bool(peers))):
                expected, rows = wider, retried
                found.nudged_steps.append(number)
            del wider
        found.subject += rows + compare_replicas(number, ranks)
        if peers:
            found.control += [] if plan.random else compare_step(peers, expected, buffers=False)
            found.control += compare_replicas(number, peers)
        wanted = assemble([step.gradients for step in expected.ranks])
        found.idle.append({name for name, copies in wanted.items() if copies[0].dtype is None})
        previous = ranks
        del exact, rounded, plain, expected, wanted  # Before the next step's are computed.
    return found


def _audit_updates(
    plan: Plan, device: torch.device, steps: Steps, subject: Steps, idle: list[set[str]]
) -> Iterator[Comparison]:
    """Is each new weight what the workload's optimizer makes of the run's own gradients?"""
    models = [OneProcess(plan, device, exact=exact) for exact in (True, False)]
    optimizers = [plan.workload.optimizer(one.model.parameters()) for one in models]
    for number, ranks in enumerate(steps, start=1):
        report_status(f"update {number} of {len(steps)}")
        for model in models if number > 1 else []:
            model.load(subject[number - 2])
        exact, rounded = (
            m.update(o, ranks, idle[number - 1]) for m, o in zip(models, optimizers, strict=True)
        )
        wanted, others = (
            [step] * len(ranks) for step in (replace(exact, before=rounded.before), rounded)
        )
        yield from compare_updates(
            ranks, Expected(number, plan.topology(number), wanted, Precision(), 0.0, [others])
        )
        del exact, rounded, wanted, others
