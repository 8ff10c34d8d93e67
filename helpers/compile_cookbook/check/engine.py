"""The order in which a check asks its questions."""

from dataclasses import dataclass

from ..core.formats.results import Question
from .asking import Answer, Check, Compared, Diagnosis
from .cause.diagnosis import diagnose
from .comparison import compare
from .dropout import with_equal_masks
from .exercise import with_later_graphs, with_nudged_weights
from .questions import (
    checkpoint,
    compiled_code,
    data_and_updates,
    divided,
    loads_and_copies,
    one_process,
    resuming,
)
from .questions.matches_baseline import with_coverage
from .second_opinions import with_second_opinions

# Each of these is asked by default, and is left out by --quick.
_FURTHER_QUESTIONS = {
    Question.MATCHES_ONE_PROCESS: one_process.ask,
    Question.DATA_AND_UPDATES: data_and_updates.ask,
    Question.LOADS_AND_COPIES: loads_and_copies.ask,
    Question.CHECKPOINT_LOADS: checkpoint.ask,
}
_ONLY_FOR_SCRIPTS = {Question.RESUMES_CORRECTLY: resuming.ask}


@dataclass(frozen=True)
class Findings:
    compared: Compared
    answers: list[Answer]
    diagnosis: Diagnosis


def run_check(check: Check) -> Findings:
    compared = compare(check.baseline.record(check))  # The replicas, and then the baseline.
    compared = with_equal_masks(compared)
    if not check.quick:
        compared = with_later_graphs(compared)
    main = with_second_opinions(compared)
    compared = main if check.quick else with_nudged_weights(main)
    answers = [compiled_code.ask(main), with_coverage(compared), compared.replicas]
    if check.divides_model:
        answers.append(divided.ask(main))

    further = _FURTHER_QUESTIONS | (_ONLY_FOR_SCRIPTS if check.is_script else {})
    for question, ask in further.items():
        if question is not compared.numbers.question:
            left_out = Answer(question, skipped="A quick check leaves this out.")
            answers.append(left_out if check.quick else ask(main))

    return Findings(compared, answers, diagnose(compared))
