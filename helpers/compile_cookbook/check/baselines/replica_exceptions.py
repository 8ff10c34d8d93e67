"""Which tensors of a script are replicas, where no wrapper says so or their gradients differ."""

from ...core.formats.results import Note, Obstacle, Remark
from ...core.observations import Inspection
from ...instrument.changes import FollowGradients, NegateLoss, RaiseLearningRate, WatchExchanges
from ...judge import replicas
from ...judge.compare import Steps
from ...judge.tolerances import Precision
from ..asking import Check, ReplicaRules


def _cut_by_hand(
    eager_run: Steps, watched: Steps, inspections: list[Inspection], unequal: set[str]
) -> bool:
    """Whether the ranks divide one model, and are not just replicas that gather their features."""
    seen = [step.conditions for ranks in watched for step in ranks]
    layouts = [record.layout for step in eager_run[0] for record in step.weights.values()]
    if not any(one.exchanged_activations for one in seen) or any(one.shard for one in layouts):
        return False  # Where some shards are described, the other tensors should be replicas.
    apart, constant = replicas.started_apart(eager_run), replicas.started_constant(eager_run)
    if unequal & apart and unequal - apart - constant:  # Those look like unreduced replicas.
        return False
    one_batch = len({one.first_input for one in inspections}) == 1 and bool(
        inspections[0].first_input
    )
    stages = any(one.sent_activations for one in seen) and any(
        s.loss is None for s in eager_run[-1]
    )
    experts = any(one.routed_activations for one in seen) and unequal <= apart | constant
    reduced = any(name not in unequal for step in eager_run[0] for name in step.weights)
    return one_batch or stages or (experts and reduced)


def find_exceptions(
    check: Check, eager_run: Steps, inspections: list[Inspection], precision: Precision
) -> ReplicaRules:
    """A script whose replicas have equal gradients has none, and needs no further run."""
    unequal, lone = (
        replicas.unequal_gradients(eager_run, precision),
        replicas.held_by_some(eager_run),
    )
    suspects = unequal.keys() | replicas.without_peer_gradient(eager_run)
    if suspects and replicas.weights_stay_equal(eager_run):
        moving = check.eager_again("with weights that move", RaiseLearningRate())
        plain = check.runs.get(moving.without(FollowGradients))
        if plain.failures:
            return ReplicaRules(obstacle=Remark(Obstacle.EAGER_FAILED, failure=plain.failures[0]))
        if replicas.weights_stay_equal(plain.steps):
            return _negate_ranks(check, plain.steps, suspects, set(unequal))
    presumed = {name for name, guaranteed in unequal.items() if not guaranteed}
    collectives = any(step.conditions.collectives for step in eager_run[-1])  # Shards need some.
    apart = presumed & replicas.unwrapped(eager_run) & replicas.started_apart(eager_run)
    shards = collectives and bool(apart)
    watching = check.eager_again("watching its communication", WatchExchanges())
    if collectives and not shards and (presumed or lone):
        watched = check.runs.get(watching)
        shards = any(s.conditions.exchanged_activations for ranks in watched.steps for s in ranks)
        lone = set() if shards else lone  # Stages with names of their own have no replicas.
        shards |= len(watched.steps) < len(eager_run)
    if shards and presumed:
        unclear = presumed | replicas.started_apart(eager_run) & replicas.unwrapped(eager_run)
        watched = check.runs.get(watching)
        if _cut_by_hand(eager_run, watched.steps, inspections, presumed):
            return ReplicaRules(
                unclear=unclear, note=Remark(Note.REPLICAS_NOT_CHECKED, names=sorted(unclear))
            )
        return ReplicaRules(
            unclear=unclear, obstacle=Remark(Obstacle.MAYBE_SHARDS, name=min(presumed))
        )
    return ReplicaRules(obstacle=Remark(Obstacle.ON_SOME_RANKS, name=min(lone)) if lone else None)


def _negate_ranks(
    check: Check, plain: Steps, suspects: set[str], unequal: set[str]
) -> ReplicaRules:
    """Equal weights do not prove a reduction: ZeroRedundancyOptimizer broadcasts them anyway."""
    ignored, proven = set[str](), set[str]()
    for rank in (0, len(plain[0]) - 1):
        spec = check.eager_again("negating a loss", RaiseLearningRate(), NegateLoss(rank))
        negated = check.runs.get(spec.without(FollowGradients))
        found = replicas.ignored_rank(suspects, plain, negated.steps, rank)
        ignored |= suspects if negated.failures else found.keys()
        proven |= {name for name, proof in found.items() if proof} & unequal
    obstacle = Remark(Obstacle.REDUCTION_UNKNOWN, name=min(ignored)) if ignored else None
    return ReplicaRules(reduced_later=unequal - proven, obstacle=obstacle)
