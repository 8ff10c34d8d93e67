"""Does the job train what one process would? This is asked where the baseline is the eager run."""

from ...core.formats.results import Question
from ..asking import Answer, Compared


def ask(compared: Compared) -> Answer:
    why = "One process cannot draw the random numbers that the ranks drew."
    if compared.pair.check.is_script:
        why = "A script is only compared with itself in eager mode."
    missed = "A fault that both runs share, such as a sum in place of a mean, is not found."
    return Answer(Question.MATCHES_ONE_PROCESS, skipped=f"{why} {missed}")
