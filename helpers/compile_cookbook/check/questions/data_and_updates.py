"""Is the loss finite, does each rank get its own batches, and is every parameter updated?"""

from ...core.formats.results import Question
from ...core.recording import Recording
from ...instrument.changes import Inspect
from ...judge import warnings
from ..asking import Answer, Compared, stopped_early


def ask(compared: Compared) -> Answer:
    pair, question = compared.pair, Question.DATA_AND_UPDATES
    eager = pair.eager or Recording()
    found = list(warnings.loss_not_finite(pair.compiled, eager))
    if eager.steps and pair.check.eager.get(Inspect):
        found += [*warnings.same_batches(eager), *warnings.never_updated(eager)]
        covered = (
            "Every loss is finite, no two data-parallel ranks got the same batches, and no "
            "parameter with a gradient was left without an update."
        )
    elif compared.evidence.has_reference and compared.numbers.comparisons:
        covered = (
            "Every loss is finite. Each rank's batches and every update are part of the "
            "comparison with one process."
        )
    elif found:
        covered = ""
    elif eager.steps:
        return Answer(question, skipped="The job fails under the hooks that would look for this.")
    else:
        return stopped_early(question)
    return Answer(question, covered, warnings=found)
