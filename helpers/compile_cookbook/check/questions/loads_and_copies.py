"""Does a wrapper's prefix, such as `_orig_mod.`, make a load or an EMA miss its parameters?"""

from ...core.formats.results import Question
from ...core.recording import Event
from ...instrument.changes import Inspect
from ...judge import warnings
from ..asking import Answer, Compared, stopped_early


def ask(compared: Compared) -> Answer:
    pair, check, question = compared.pair, compared.pair.check, Question.LOADS_AND_COPIES
    if not (pair.eager or pair.compiled).steps:
        return stopped_early(question)
    if pair.eager is None and Event.KEEPS_A_COPY not in pair.compiled.events:
        return Answer(question, skipped="The function keeps no copy of the model, such as an EMA.")
    eager = pair.eager or check.runs.get(check.eager)
    if not (check.eager.get(Inspect) and eager.steps):
        return Answer(question, skipped="The job fails under the hooks that would look for this.")
    plain = None
    if warnings.names_in_doubt(eager):
        plain = check.runs.get(check.eager_again("with plain names", Inspect(plain_names=True)))
    found = list(warnings.prefixes(eager, plain))
    if plain and plain.failures and not found:
        names = eager.inspections[0].names
        return Answer(
            question,
            skipped=f"The job met the prefix {names.prefix} at {names.where}, and a load or a copy "
            f"of the weights had no effect. The check cannot tell whether the prefix is to blame, "
            f"because the job fails when the prefix is hidden from it. Look at that line yourself.",
        )
    return Answer(
        question,
        "No load or copy of the weights missed a parameter because of a wrapper's prefix.",
        warnings=found,
    )
