"""The decision, from plain data. Nothing here knows a framework or touches a tensor."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import get_args

from ..result import LAUNCHER_RANK, Comparison, Failure, Kind, RankFacts, Verdict

_KINDS = get_args(Kind)  # In the order in which a step computes them.


@dataclass(frozen=True)
class RunEvidence:
    ranks: list[RankFacts] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    timed_out: bool = False


@dataclass(frozen=True)
class Evidence:
    steps: list[int]  # How many each rank should have recorded.
    timeout: float
    subject: RunEvidence
    control: RunEvidence
    random: bool = False  # The control stands in for the reference.
    obstacle: str | None = None  # Why one process could not give a usable reference.
    script: bool = False  # There is no reference at all, and losses are not compared.


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str
    culprit: Comparison | None = None
    without_compile_too: bool | None = None


def decide(evidence: Evidence) -> Decision:
    subject = evidence.subject
    if subject.timed_out:
        stuck = [f.rank for f in subject.failures if f.story and f.rank != LAUNCHER_RANK]
        where = f"on {_ranks(stuck)}" if stuck else "in the launcher"
        return Decision("timeout", f"Time ran out after {evidence.timeout:g} s {where}.")
    if subject.failures:
        return _error(evidence)
    if culprit := first_finding(subject.comparisons):
        return _mismatch(evidence, culprit)
    if obstacle := _obstacle(evidence):
        return Decision("inconclusive", obstacle)
    if eager := [rank for rank, facts in enumerate(subject.ranks) if not facts.compiled_share]:
        helpers = any(subject.ranks[rank].graphs for rank in eager)
        what = "no graph that holds the model's parameters" if helpers else "no compiled graph"
        reason = f"The numbers agree, but {what} ran in the training steps on {_ranks(eager)}."
        return Decision("not_compiled", reason)
    against = "the run without compile" if evidence.random else "one process"
    what = "Gradients" if evidence.script else "Losses, gradients"
    replicas = any(row.kind == "replica" for row in subject.comparisons) or not evidence.script
    return Decision(
        "pass",
        f"{what} and updates agree with {against} in every step, "
        f"{'replicas agree, ' * replicas}and compiled code ran on every rank.",
    )


def first_finding(comparisons: Iterable[Comparison]) -> Comparison | None:
    """The earliest failure: by step, then in the order a step computes, then by rank."""
    failed = (row for row in comparisons if row.failed)
    return min(failed, key=lambda row: (row.step, _KINDS.index(row.kind), row.rank), default=None)


def worst_by_step(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """For each step and kind, the comparison that used the most of its allowance."""
    worst: dict[tuple[int, int], Comparison] = {}
    for row in comparisons:
        key = (row.step, _KINDS.index(row.kind))
        if key not in worst or row.ratio > worst[key].ratio:
            worst[key] = row
    return [worst[key] for key in sorted(worst)]


def tell(failure: Failure) -> str:
    """What happened to a rank, as the end of a sentence that starts with the rank."""
    # The first line, with those that only continue it: after a colon, or in mid-sentence.
    text = re.sub(r"(?<=:)\s*\n\s*| *\n(?=[a-z])", " ", failure.summary).splitlines()[0].strip()
    if len(text) > 200:
        text = text.partition(". ")[0]
    text = f"{text[:300]} [cut short]" if len(text) > 300 else text.rstrip(".:")
    return f"raised {text}" if re.match(r"\w+:", failure.summary) else text


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(map(str, ranks))}"


def _error(evidence: Evidence) -> Decision:
    first, too = evidence.subject.failures[0], bool(evidence.control.failures)
    context = "With or without compile" if too else "Only with compile"
    return Decision("error", f"{context}, {first.who} {tell(first)}.", None, too)


def _describe(row: Comparison) -> str:
    subject = {
        "loss": "the loss",
        "gradient": f"the gradient of {row.name}",
        "update": f"the update of {row.name}",
        "buffer": f"the buffer {row.name}",
        "replica": f"the replica of {row.name}",
    }[row.kind]
    if row.problem:
        return f"{row.name if 'record' in row.problem else subject} {row.problem}"
    if row.scale == 0:
        return f"{subject} is zero"
    if row.scale is not None:
        return f"{subject} is {row.scale:.5g} times what it should be"
    return f"{subject} is off by {row.error:.1e} where {row.allowance:.1e} is allowed"


def _mismatch(evidence: Evidence, culprit: Comparison) -> Decision:
    control, clauses = evidence.control, [_describe(culprit)]
    at_step = [row for row in evidence.subject.comparisons if row.step == culprit.step]
    if culprit.kind != "replica" and any(row.failed and row.kind == "replica" for row in at_step):
        clauses.append("the replicas differ")
    losses = [facts.losses[culprit.step - 1 : culprit.step] for facts in evidence.subject.ranks]
    # Rank 0's loss is right, so the others have not just computed the same wrong thing.
    if culprit.kind == "loss" and culprit.rank > 0 and all(loss == losses[0] for loss in losses):
        clauses.append("every rank has the same loss, as if from the same batch")
    too: bool | None
    if any(row.failed and row.step <= culprit.step for row in control.comparisons):
        too, ending = True, "it is wrong without compile too"
    elif _control_fault(evidence) is None:
        too = False
        ending = (
            "it happens only with compile" if evidence.script else "it is right without compile"
        )
    else:
        too, ending = None, "there is no sound run without compile to set beside it"
    where = f"At step {culprit.step} on rank {culprit.rank}"
    return Decision("mismatch", f"{where}, {', and '.join(clauses)}; {ending}.", culprit, too)


def _control_fault(evidence: Evidence) -> str | None:
    control = evidence.control
    if control.timed_out:
        return f"The run without compile did not finish within {evidence.timeout:g} s."
    if control.failures:
        return f"Without compile, {control.failures[0].who} {tell(control.failures[0])}."
    if any(facts.graphs for facts in control.ranks):
        return "The run without compile ran a compiled graph, so it is no control."
    if any(len(f.losses) < steps for f, steps in zip(control.ranks, evidence.steps, strict=True)):
        return "The run without compile recorded fewer steps."
    return None


def _obstacle(evidence: Evidence) -> str | None:
    """Why the absence of a finding is not yet a pass."""
    subject = evidence.subject
    for rank, facts in enumerate(subject.ranks):
        if len(facts.losses) < evidence.steps[rank]:
            return (
                f"Rank {rank} recorded {len(facts.losses)} of {evidence.steps[rank]} steps; "
                f"call job.record(model, loss) after every optimizer step."
            )
    if obstacle := evidence.obstacle or _control_fault(evidence):
        return obstacle
    compared = {(row.step, row.rank) for row in subject.comparisons if row.kind == "gradient"}
    if not compared or len(compared) < sum(evidence.steps):
        return "Not every step and rank had gradients to compare."
    if loose := next((row for row in subject.comparisons if not row.judgeable), None):
        what = "the loss" if loose.kind == "loss" else f"the {loose.kind} of {loose.name}"
        where = "without compile" if evidence.script else "in one process"
        return (
            f"At step {loose.step}, {what} is not finite or is swamped by rounding {where} "
            f"too (it would need an allowance of {loose.allowance:.1e}), so a fault could hide."
        )
    return None
