"""Are the data and the updates what the job's author meant?"""

from collections.abc import Iterator

from ...core.formats.results import Question, Remark
from ...core.recording import Recording
from ...instrument.changes import Inspect, WatchTraining
from ...judge import training, warnings
from ..asking import Answer, Compared, stopped_early
from ..held_runs import HeldRuns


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
        if compared.pair.check.eager.get(WatchTraining):
            yield from _covered_in_training(inspected)


def _covered_in_training(eager: Recording) -> Iterator[str]:
    if len(eager.steps) > 2:
        yield "Nothing was wrong with the clearing of gradients, tied weights or learning rates."
    pairs = (pair for rank in eager.training for pair in training.epoch_pairs(rank))
    if any(first.shuffled_indices for first, _ in pairs):
        yield "The second epoch has another order than the first."


def _same_noise(compared: Compared, eager: Recording) -> Iterator[Remark]:
    """A script with a loader has this run anyway. Any other gets it only if there is a reason."""
    held = HeldRuns(compared.pair.check, eager)
    if compared.trains_as_written and (held.rounds or training.ranks_that_draw_alike(eager)):
        yield from training.same_noise(eager, held.check.runs.get(held.as_it_is))


def ask(compared: Compared) -> Answer:
    pair, question = compared.pair, Question.DATA_AND_UPDATES
    eager = pair.eager or Recording()
    inspected = eager if eager.steps and pair.check.eager.get(Inspect) else None
    found = list(warnings.loss_not_finite(pair.compiled, eager))
    if inspected:
        same_batches = list(warnings.same_batches(inspected))
        found += [*same_batches, *warnings.never_updated(inspected)]
        if pair.check.eager.get(WatchTraining):
            found += training.warnings_about(inspected)
            # Ranks that draw the same batches at random have been reported already.
            found += [] if same_batches else _same_noise(compared, inspected)
    if found or inspected or (compared.evidence.has_reference and compared.numbers.comparisons):
        return Answer(question, " ".join(_covered(compared, inspected)), warnings=found)
    if eager.steps:
        return Answer(question, skipped="The job fails under the hooks that would look for this.")
    return stopped_early(question)
