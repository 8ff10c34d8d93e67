"""Walking the recorded steps beside the reference, one step at a time, for the judge to compare.

Each step is recomputed from the weights that the subject had before it. Rounding therefore cannot
grow over steps, and those weights are themselves checked, as the update of the step before.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from ..core.recording import Step
from ..core.results import Comparison
from ..judge.allowance import Precision
from ..judge.assemble import assemble, seen_from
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
    device = torch.device("cpu") if plan.reference_on_host else device
    for steps, rows in ((subject, found.subject), (control, found.control)):
        if steps := steps[: len(found.idle)]:
            for ranks in _alike(plan, steps, subject):
                places = set(map(plan.topology(1).place, ranks))
                updates = _audit_updates(plan, device, steps, subject, found.idle, ranks[0])
                rows += [
                    row for row in updates if plan.topology(row.step).place(row.rank) in places
                ]
    return found


def _alike(plan: Plan, steps: Steps, subject: Steps) -> list[list[int]]:
    """One rank of each stage and tensor-parallel index, grouped by the numbers that they see.

    Each computes the gradient of an unsharded weight for itself, and may round it its own way.
    """
    tables = [[step.gradients for step in ranks] for ranks in steps]
    tables += [[step.weights for step in ranks] for ranks in subject[:-1]]
    assembled, groups = list(map(assemble, tables)), defaultdict(list)
    topology = plan.topology(1)
    firsts = {topology.place(rank): rank for rank in reversed(topology.data_groups[0])}
    for rank in sorted(firsts.values()):
        groups[tuple(tuple(seen_from(rank, copies).items()) for copies in assembled)].append(rank)
    return list(groups.values())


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
    reference = OneProcess(
        plan, torch.device("cpu") if plan.reference_on_host else device, exact=True
    )
    calibration = OneProcess(plan, device, exact=False)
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
        found.subject += rows + compare_replicas(subject[:number], plain.precision)
        if peers:
            found.control += [] if plan.random else compare_step(peers, expected, buffers=False)
            found.control += compare_replicas(control[:number], plain.precision)
        wanted = assemble([step.gradients for step in expected.ranks])
        found.idle.append({name for name, copies in wanted.items() if copies[0].dtype is None})
        previous = ranks
        del exact, rounded, plain, expected, wanted  # Before the next step's are computed.
    return found


def _audit_updates(
    plan: Plan, device: torch.device, steps: Steps, subject: Steps, idle: list[set[str]], rank: int
) -> Iterator[Comparison]:
    """Is each new weight what the workload's optimizer makes of the gradients that `rank` saw?"""
    models = [OneProcess(plan, device, exact=exact) for exact in (True, False)]
    optimizers = [plan.workload.optimizer(one.model.parameters()) for one in models]
    for number, ranks in enumerate(steps, start=1):
        report_status(f"update {number} of {len(steps)}")
        for model in models if number > 1 else []:
            model.load(subject[number - 2], rank)
        exact, rounded = (
            m.update(o, ranks, idle[number - 1], rank)
            for m, o in zip(models, optimizers, strict=True)
        )
        wanted, others = (
            [step] * len(ranks) for step in (replace(exact, before=rounded.before), rounded)
        )
        yield from compare_updates(
            ranks, Expected(number, plan.topology(number), wanted, Precision(), 0.0, [others])
        )
        del exact, rounded, wanted, others
