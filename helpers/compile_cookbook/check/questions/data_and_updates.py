"""Is the loss finite, does each rank get its own batches, and is every parameter updated?"""

from collections.abc import Iterator

from ...core.formats.results import Question
from ...core.recording import Recording
from ...instrument.changes import Inspect
from ...judge import warnings
from ..asking import Answer, Compared, stopped_early


def _covered(compared: Compared, inspected: Recording | None) -> Iterator[str]:
    """A sentence for each thing that the runs had evidence about."""
    if any(loss is not None for rank in compared.pair.compiled.ranks for loss in rank.losses):
        yield "Every loss is finite."
    if compared.evidence.has_reference and compared.numbers.comparisons:
        yield "The batches and the updates are part of the comparison with one process."
    elif inspected:
        ranks = inspected.inspections
        if len(ranks) > 1 and all(any(rank.batches) for rank in ranks):
            yield "No two data-parallel ranks got the same batches throughout."
        if len(inspected.steps) > 1:
            yield "Every parameter that got gradients was updated."
        else:
            yield "One step is too few to see whether every parameter is updated."


def ask(compared: Compared) -> Answer:
    pair, question = compared.pair, Question.DATA_AND_UPDATES
    eager = pair.eager or Recording()
    inspected = eager if eager.steps and pair.check.eager.get(Inspect) else None
    found = list(warnings.loss_not_finite(pair.compiled, eager))
    if inspected:
        found += [*warnings.same_batches(inspected), *warnings.never_updated(inspected)]
    if found or inspected or (compared.evidence.has_reference and compared.numbers.comparisons):
        return Answer(question, " ".join(_covered(compared, inspected)), warnings=found)
    if eager.steps:
        return Answer(question, skipped="The job fails under the hooks that would look for this.")
    return stopped_early(question)
