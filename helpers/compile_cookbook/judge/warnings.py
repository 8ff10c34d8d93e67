"""What is wrong with a script's job even if compile changes nothing in it."""

import itertools
import math
from collections.abc import Iterator

from ..core.recording import Event, Recording
from ..core.results import Remark, WarningKind
from ..core.sightings import Audit, Compilation
from .decide import Decision, Evidence

LEAST_SHARE = 0.5


def names_in_doubt(control: Recording) -> bool:
    """Whether the script met a wrapper's prefix, and a copy or a load had no effect."""
    names = control.audits[0].names if control.audits else None
    return bool(names and names.prefix and not names.missed_load) and any(
        audit.names.still or audit.names.passed_over for audit in control.audits
    )


def find_warnings(decision: Decision, evidence: Evidence, plain: Recording | None) -> list[Remark]:
    """`plain` is the control again, with no prefix in any name."""
    subject, control = evidence.subject, evidence.control or Recording()
    found = [*_little_compiled(decision, subject, control), *_not_finite(subject, control)]
    if control.steps:
        found += [*_same_batches(control), *_never_updated(control), *_prefixes(control, plain)]
    return found


def _share(compilation: Compilation, audit: Audit) -> float:
    """A recipe may leave out the embeddings and the head, however large the vocabulary is."""
    sizes = audit.frozen | compilation.sizes
    return max(
        sum(sizes[name] for name in names & compilation.compiled)
        / max(1, sum(sizes[name] for name in names))
        for names in (set(sizes), sizes.keys() - compilation.vocabulary)
    )


def _little_compiled(
    decision: Decision, subject: Recording, control: Recording
) -> Iterator[Remark]:
    shares = list(map(_share, subject.compilations, control.audits))
    if decision.verdict != "not_compiled" and 0 < min(shares, default=0) < LEAST_SHARE:
        yield Remark(WarningKind.LITTLE_COMPILED, share=min(shares), rank=shares.index(min(shares)))


def _not_finite(subject: Recording, control: Recording) -> Iterator[Remark]:
    for run in (subject, control):
        losses = (
            (step, rank, loss)
            for rank, facts in enumerate(run.ranks)
            for step, loss in enumerate(facts.losses, start=1)
            if loss is not None and not math.isfinite(loss)
        )
        if (first := min(losses, default=None)) or Event.LOSS_NOT_FINITE in run.events:
            eager: bool | None = Event.LOSS_NOT_FINITE in control.events
            if not eager and (not first or first[0] > len(control.steps)):
                eager = None
            yield Remark(WarningKind.LOSS_NOT_FINITE, first=first, without_compile=eager)
            return


def _data_parallel(control: Recording, one: int, other: int) -> bool:
    if wrapped := control.audits[one].data_ranks:
        return other in wrapped
    # With no wrapper, ranks that each hold the whole model, and end each step with equal weights.
    weights = [[ranks[rank].weights for ranks in control.steps] for rank in (one, other)]
    layouts = (record.layout for table in weights[0] for record in table.values())
    whole = not any(layout.wrapper or layout.stage is not None for layout in layouts)
    return whole and bool(control.ranks[one].group_size) and weights[0] == weights[1]


def _same_batches(control: Recording) -> Iterator[Remark]:
    audits, facts = control.audits, control.ranks
    for one, other in itertools.combinations(range(len(audits)), 2):
        # The targets may differ where the inputs do not.
        same_loss = repr(facts[one].losses) == repr(facts[other].losses)
        # Before the first step, one rank alone may have tried the model out.
        batches = [audits[rank].batches[len(control.steps) > 1 :] for rank in (one, other)]
        same = any(batches[0]) and batches[0] == batches[1]
        same &= same_loss or audits[one].random_forward
        if same and _data_parallel(control, one, other):
            yield Remark(WarningKind.SAME_BATCHES, ranks=[one, other])
            return


def _never_updated(control: Recording) -> Iterator[Remark]:
    updated = {name for ranks in control.steps for step in ranks for name in step.weights}
    names = dict.fromkeys(name for audit in control.audits for name in audit.never_updated)
    if idle := [name for name in names if name not in updated]:
        stale = max(audit.stale_tensors for audit in control.audits)
        yield Remark(WarningKind.NEVER_UPDATED, names=idle, steps=len(control.steps), stale=stale)


def _prefixes(control: Recording, plain: Recording | None) -> Iterator[Remark]:
    # DDP gives the other ranks the weights of the first.
    if miss := control.audits[0].names.missed_load:
        yield Remark(WarningKind.PREFIX_IN_LOAD, **vars(miss))
    if not plain or plain.failures:
        return
    pairs = [(a.names, b.names) for a, b in zip(control.audits, plain.audits, strict=True)]
    own, other = pairs[0]
    if not own.strips_prefix and (missed := sorted(other.loaded - own.loaded)):
        facts = {"prefix": own.prefix, "where": own.where, "name": missed[0], "count": len(missed)}
        yield Remark(WarningKind.PREFIX_IN_LOAD, **facts)
    own, other = max(pairs, key=lambda pair: pair[1].moved - pair[0].moved)
    if count := max(0, min(own.still, other.moved - own.moved)):
        yield Remark(WarningKind.PREFIX_IN_COPY, prefix=own.prefix, where=own.where, count=count)
