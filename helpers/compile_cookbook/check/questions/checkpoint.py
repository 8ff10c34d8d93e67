"""Does the run's checkpoint give the plain model the weights that were trained?"""

from ...core.formats.results import Question, Remark, WarningKind
from ...core.recording import Recording
from ...judge.checkpoint import checkpoint_fault, is_sharded
from ...report.sentences import verdict
from ..asking import Answer, Compared


def outcomes(run: Recording) -> dict[int, tuple[bool, str]]:
    """For each rank that recorded a checkpoint: whether it loads, and the end of a sentence."""
    found = {}
    for rank, checkpoint in enumerate(run.checkpoints):
        if checkpoint and (fault := checkpoint_fault(run.checkpoints, run, rank)):
            found[rank] = False, verdict.sentence(fault)
        elif checkpoint:
            sharded = is_sharded(checkpoint)
            found[rank] = True, verdict.SHARDS_FIT if sharded else verdict.CHECKPOINT_LOADS
    return found


def ask(compared: Compared) -> Answer:
    question = Question.CHECKPOINT_LOADS
    if compared.pair.check.is_script:
        return Answer(question, skipped="The files that a script saves are not inspected.")
    if not (found := sorted(outcomes(compared.pair.compiled).values())):
        return Answer(question, skipped="The job recorded no checkpoint.")
    loads, what = found[0]
    if loads:
        return Answer(question, f"The checkpoint {what}.")
    return Answer(question, warnings=[Remark(WarningKind.CHECKPOINT_DOES_NOT_LOAD, what=what)])
