"""Does each rank of a tensor-parallel or pipeline job hold only a part of the model?"""

from ...core.formats.results import Question, Remark, WarningKind
from ...report import facts
from ..asking import Answer, Compared, stopped_early

_WHOLE = 0.999


def ask(compared: Compared) -> Answer:
    """A plan that matches no layer changes nothing, so the job trains correctly all the same."""
    ranks = compared.pair.compiled.ranks
    if not (ranks and all(rank.losses for rank in ranks)):
        return stopped_early(Question.MODEL_IS_DIVIDED)
    if all(rank.held_share > _WHOLE for rank in ranks):
        return Answer(Question.MODEL_IS_DIVIDED, warnings=[Remark(WarningKind.NOTHING_SHARDED)])
    held = facts.per_rank(ranks, lambda rank: f"{rank.held_share:.0%}")
    return Answer(Question.MODEL_IS_DIVIDED, f"The share of the parameters on each rank: {held}.")
