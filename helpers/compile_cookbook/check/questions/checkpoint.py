"""Does the run's checkpoint give the plain model the weights that were trained?"""

from ...core.formats.results import Question, Remark, WarningKind
from ...core.recording import Recording
from ...instrument.changes import Inspect
from ...judge.checkpoint import checkpoint_fault, is_sharded
from ...report.sentences import verdict
from ..asking import Answer, Compared, stopped_early

_QUESTION = Question.CHECKPOINT_LOADS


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
    if compared.pair.check.is_script:
        return _about_saves(compared)
    if not (found := sorted(outcomes(compared.pair.compiled).values())):
        return Answer(_QUESTION, skipped="The job recorded no checkpoint.")
    loads, what = found[0]
    if loads:
        return Answer(_QUESTION, f"The checkpoint {what}.")
    return Answer(_QUESTION, warnings=[Remark(WarningKind.CHECKPOINT_DOES_NOT_LOAD, what=what)])


def _about_saves(compared: Compared) -> Answer:
    """The eager run has the same wrappers as the compiled one, so it saves the same keys."""
    eager = compared.pair.eager
    if not (eager and eager.steps):
        return stopped_early(_QUESTION)
    if not compared.pair.check.eager.get(Inspect):
        return Answer(_QUESTION, skipped="The job fails under the hooks that would look for this.")
    saves = [save for rank in eager.saves for save in rank]
    if not saves:
        steps = verdict.count(len(eager.steps), "optimizer step")
        return Answer(_QUESTION, skipped=f"The script saved no state dict in its first {steps}.")
    if wrong := next((save for save in saves if save.prefixed), None):
        what = (
            f"{wrong.file} (saved at {wrong.where}) does not load into the plain model: "
            f"{len(wrong.prefixed)} of its {wrong.keys} keys have a wrapper's prefix, such as "
            f"{wrong.prefixed[0]}"
        ).strip()
        return Answer(_QUESTION, warnings=[Remark(WarningKind.CHECKPOINT_DOES_NOT_LOAD, what=what)])
    files = list(dict.fromkeys(save.file or f"what is saved at {save.where}" for save in saves))
    covered = (
        f"The keys in {verdict.some(files, 3)} have no wrapper's prefix. Values were not compared."
    )
    return Answer(_QUESTION, covered)
