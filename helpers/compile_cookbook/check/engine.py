"""The order in which a check asks its questions."""

from dataclasses import dataclass, replace

from ..core.formats.results import Note, Obstacle, Question, Remark
from ..instrument.changes import DrawLikeEager, NoDropout
from .asking import Answer, Check, Compared, Diagnosis
from .cause.diagnosis import diagnose
from .comparison import compare
from .questions import checkpoint, compiled_code, data_and_updates, loads_and_copies, one_process
from .second_opinions import with_second_opinions

# Each of these is asked by default, and is left out by --quick.
_FURTHER_QUESTIONS = {
    Question.MATCHES_ONE_PROCESS: one_process.ask,
    Question.DATA_AND_UPDATES: data_and_updates.ask,
    Question.LOADS_AND_COPIES: loads_and_copies.ask,
    Question.CHECKPOINT_LOADS: checkpoint.ask,
}


@dataclass(frozen=True)
class Findings:
    compared: Compared
    answers: list[Answer]
    diagnosis: Diagnosis


def run_check(check: Check) -> Findings:
    compared = compare(check.baseline.record(check))  # The replicas, and then the baseline.
    if _drew_other_random_numbers(compared):
        compared = _compare_without_dropout(check)
    compared = with_second_opinions(compared)
    answers = [compiled_code.ask(compared), compared.numbers, compared.replicas]

    for question, ask in _FURTHER_QUESTIONS.items():
        if question is not compared.numbers.question:
            left_out = Answer(question, skipped="A quick check leaves this out.")
            answers.append(left_out if check.quick else ask(compared))

    return Findings(compared, answers, diagnose(compared))


def _drew_other_random_numbers(compared: Compared) -> bool:
    """Only a script can be run without its dropout. A recipe's baseline knows of its own."""
    obstacle = compared.evidence.obstacle
    is_script = compared.pair.check.is_script
    return is_script and obstacle is not None and obstacle.kind is Obstacle.OTHER_RANDOM_NUMBERS


def _compare_without_dropout(check: Check) -> Compared:
    compiled = check.compiled.changed(NoDropout(), DrawLikeEager(from_the_start=True))
    check = check.with_compiled(compiled).with_eager(check.eager.changed(NoDropout()))
    pair = check.baseline.record(check)
    return compare(replace(pair, notes=[*pair.notes, Remark(Note.DROPOUT_OFF)]))
