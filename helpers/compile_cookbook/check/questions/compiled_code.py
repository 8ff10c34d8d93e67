"""Did the training steps go through compiled code, on every rank?"""

from ...core.formats.results import Note, Question, Remark
from ...judge.decide import ranks_without_compiled_code
from ...judge.warnings import little_compiled
from ...report import facts
from ...report.sentences import verdict
from ..asking import Answer, Compared, stopped_early


def ask(compared: Compared) -> Answer:
    pair, run = compared.pair, compared.pair.compiled
    if not (run.ranks and all(rank.losses for rank in run.ranks)):
        return stopped_early(Question.COMPILED_CODE_RAN)
    notes = [
        Remark(Note.UNCOMPILED_STEPS, rank=number, steps=rank.uncompiled_steps)
        for number, rank in enumerate(run.ranks)
        if rank.compiled_share and rank.uncompiled_steps and not rank.gave_up
    ]
    limits = [limit for compilation in run.compilations for limit in compilation.limits]
    if limits and not any(rank.gave_up for rank in run.ranks):
        notes.append(Remark(Note.LIMIT_ELSEWHERE, found=limits[0]))
    if eager := ranks_without_compiled_code(run):
        failure = verdict.not_compiled(run.ranks, eager)
        return Answer(Question.COMPILED_CODE_RAN, failure=failure, notes=notes)
    covered = f"{facts.per_rank(run.ranks, facts.compiled)}."
    if pair.check.quick:
        covered += " A quick check does not wait to see whether recompiling stops."
    warnings = list(little_compiled(run, pair.eager))
    return Answer(Question.COMPILED_CODE_RAN, covered, notes=notes, warnings=warnings)
