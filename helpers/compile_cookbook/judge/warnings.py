"""What is wrong with a job even if compile changes nothing in it."""

import itertools
import math
from collections.abc import Iterator

from ..core.formats.results import Remark, WarningKind
from ..core.observations import Compilation, Inspection
from ..core.recording import Event, Recording

LEAST_SHARE = 0.5


def names_in_doubt(eager_run: Recording) -> bool:
    """Return whether the script saw a wrapper's prefix, and a copy or a load had no effect."""
    names = eager_run.inspections[0].names if eager_run.inspections else None
    return bool(names and names.prefix and not names.missed_load) and any(
        inspection.names.still or inspection.names.passed_over
        for inspection in eager_run.inspections
    )


def _compiled_share(compilation: Compilation, inspection: Inspection) -> float:
    """Return the share of the parameters' elements that ran in compiled code.

    A recipe may leave the embeddings and the head uncompiled, however large the vocabulary is. The
    share is therefore computed with and without them, and the larger one counts.
    """
    sizes = inspection.frozen | compilation.sizes
    return max(
        sum(sizes[name] for name in names & compilation.compiled)
        / max(1, sum(sizes[name] for name in names))
        for names in (set(sizes), sizes.keys() - compilation.vocabulary)
    )


def little_compiled(compiled_run: Recording, eager_run: Recording | None) -> Iterator[Remark]:
    inspections = eager_run.inspections if eager_run else itertools.repeat(Inspection())
    shares = list(map(_compiled_share, compiled_run.compilations, inspections))
    if 0 < min(shares, default=0) < LEAST_SHARE:
        yield Remark(WarningKind.LITTLE_COMPILED, share=min(shares), rank=shares.index(min(shares)))


def loss_not_finite(compiled_run: Recording, eager_run: Recording) -> Iterator[Remark]:
    """Warn about the first loss that is NaN or infinite, and say whether eager has one too."""
    for run in (compiled_run, eager_run):
        losses = (
            (step, rank, loss)
            for rank, facts in enumerate(run.ranks)
            for step, loss in enumerate(facts.losses, start=1)
            if loss is not None and not math.isfinite(loss)
        )
        if (first := min(losses, default=None)) or Event.LOSS_NOT_FINITE in run.events:
            eager_losses = (loss for facts in eager_run.ranks for loss in facts.losses if loss)
            eager: bool | None = Event.LOSS_NOT_FINITE in eager_run.events
            eager = eager or not all(map(math.isfinite, eager_losses))
            if not eager and (not first or first[0] > len(eager_run.steps)):
                eager = None
            yield Remark(WarningKind.LOSS_NOT_FINITE, first=first, without_compile=eager)
            return


def are_data_parallel(eager_run: Recording, one: int, other: int) -> bool:
    """Return whether two ranks are data-parallel peers, which should get different batches."""
    if wrapped := eager_run.inspections[one].data_ranks:
        return other in wrapped
    # Without a wrapper, they are peers if each holds the whole model and they end every step with
    # equal weights.
    weights = [[ranks[rank].weights for ranks in eager_run.steps] for rank in (one, other)]
    layouts = (record.layout for table in weights[0] for record in table.values())
    whole = not any(layout.wrapper or layout.stage is not None for layout in layouts)
    return whole and bool(eager_run.ranks[one].group_size) and weights[0] == weights[1]


def same_batches(eager_run: Recording) -> Iterator[Remark]:
    """Warn if two data-parallel ranks trained on the same batches."""
    inspections, facts = eager_run.inspections, eager_run.ranks
    for one, other in itertools.combinations(range(len(inspections)), 2):
        # The losses are compared too, because the targets may differ where the inputs do not.
        same_loss = repr(facts[one].losses) == repr(facts[other].losses)
        # The first step is left out if there are others, because one rank alone may have tried the
        # model out before it.
        start = 1 if len(eager_run.steps) > 1 else 0
        batches = [inspections[rank].batches[start:] for rank in (one, other)]
        same = any(batches[0]) and batches[0] == batches[1]
        same &= same_loss or inspections[one].random_forward
        if same and are_data_parallel(eager_run, one, other):
            yield Remark(WarningKind.SAME_BATCHES, ranks=[one, other])
            return


def never_updated(eager_run: Recording) -> Iterator[Remark]:
    """Warn about trainable parameters that no rank's optimizer updated."""
    # Another rank may be the one that updates a parameter. A recipe records all of its weights in
    # every step and no `before`, so its steps do not say which of them were updated.
    steps = (step for ranks in eager_run.steps for step in ranks if step.before)
    updated = {name for step in steps for name in step.weights}
    names = dict.fromkeys(
        name for inspection in eager_run.inspections for name in inspection.never_updated
    )
    if idle := [name for name in names if name not in updated]:
        stale = max(inspection.stale_tensors for inspection in eager_run.inspections)
        yield Remark(WarningKind.NEVER_UPDATED, names=idle, steps=len(eager_run.steps), stale=stale)


def prefixes(eager_run: Recording, plain: Recording | None) -> Iterator[Remark]:
    """Warn about loads and copies that missed parameters because of a wrapper's prefix.

    `plain` is a second eager run, in which the script saw names without any prefix.
    """
    # Only rank 0's load matters, because DDP sends its weights to the other ranks.
    if miss := eager_run.inspections[0].names.missed_load:
        yield Remark(WarningKind.PREFIX_IN_LOAD, **vars(miss))
    if not plain or plain.failures:
        return
    pairs = [
        (a.names, b.names) for a, b in zip(eager_run.inspections, plain.inspections, strict=True)
    ]
    own, other = pairs[0]
    if not own.strips_prefix and (missed := sorted(other.loaded - own.loaded)):
        facts = {"prefix": own.prefix, "where": own.where, "name": missed[0], "count": len(missed)}
        yield Remark(WarningKind.PREFIX_IN_LOAD, **facts)
    own, other = max(pairs, key=lambda pair: pair[1].moved - pair[0].moved)
    if count := max(0, min(own.still, other.moved - own.moved)):
        yield Remark(WarningKind.PREFIX_IN_COPY, prefix=own.prefix, where=own.where, count=count)
