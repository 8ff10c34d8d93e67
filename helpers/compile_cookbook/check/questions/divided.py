"""Does each rank of a tensor-parallel or pipeline job hold only a part of the model?"""

from ...core.formats.results import Question, Remark, WarningKind
from ...core.recording import Step
from ...report import facts
from ..asking import Answer, Compared, stopped_early

_WHOLE = 0.999


def _shards(step: Step) -> dict[str, object]:
    return {name: record.layout.shard for name, record in step.weights.items()}


def _nothing_sharded(what: str) -> Answer:
    warning = Remark(WarningKind.NOTHING_SHARDED, what=what)
    return Answer(Question.MODEL_IS_DIVIDED, warnings=[warning])


def ask(compared: Compared) -> Answer:
    """A plan that matches no layer changes nothing, so the job trains correctly all the same."""
    ranks = compared.pair.compiled.ranks
    if not (ranks and all(rank.losses for rank in ranks)):
        return stopped_early(Question.MODEL_IS_DIVIDED)
    if all(rank.held_share > _WHOLE for rank in ranks):
        return _nothing_sharded("Every rank holds the whole model")
    steps = compared.pair.compiled.steps
    # FSDP or a pipeline may divide the model although tensor parallelism does not. Ranks 0 and 1
    # differ only in their tensor-parallel index.
    is_parallel = compared.pair.check.is_tensor_parallel
    if is_parallel and steps and _shards(steps[0][0]) == _shards(steps[0][1]):
        return _nothing_sharded("The tensor-parallel ranks hold the same parts of the model")
    held = facts.per_rank(ranks, lambda rank: f"{rank.held_share:.0%}")
    return Answer(Question.MODEL_IS_DIVIDED, f"The share of the parameters on each rank: {held}.")
