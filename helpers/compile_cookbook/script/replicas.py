"""Which tensors of a script are replicas, where no wrapper says so or their gradients differ."""

from dataclasses import dataclass, field

from ..core.results import Note, Obstacle, Remark
from ..core.sightings import Audit
from ..judge import replicas
from ..judge.allowance import Precision
from ..judge.compare import Steps
from .runs import Runs


@dataclass(frozen=True)
class Exceptions:
    reduced_later: set[str] = field(default_factory=set)  # By the optimizer, or elsewhere.
    unclear: set[str] = field(default_factory=set)  # They may be shards that were cut by hand.
    obstacle: Remark | None = None
    note: Remark | None = None


def _cut_by_hand(control: Steps, watched: Steps, audits: list[Audit], unequal: set[str]) -> bool:
    """Whether the ranks divide one model, and are not just replicas that gather their features."""
    seen = [step.conditions for ranks in watched for step in ranks]
    layouts = [record.layout for step in control[0] for record in step.weights.values()]
    if not any(one.exchanged_activations for one in seen) or any(one.shard for one in layouts):
        return False  # Where some shards are described, the other tensors should be replicas.
    apart, constant = replicas.started_apart(control), replicas.started_constant(control)
    if unequal & apart and unequal - apart - constant:  # Those look like unreduced replicas.
        return False
    one_batch = len({audit.first_input for audit in audits}) == 1 and bool(audits[0].first_input)
    stages = any(one.sent_activations for one in seen) and any(s.loss is None for s in control[-1])
    experts = any(one.routed_activations for one in seen) and unequal <= apart | constant
    reduced = any(name not in unequal for step in control[0] for name in step.weights)
    return one_batch or stages or (experts and reduced)


def find_exceptions(
    runs: Runs, control: Steps, audits: list[Audit], precision: Precision
) -> Exceptions:
    """A script whose replicas have equal gradients has none, and needs no further run."""
    unequal, lone = replicas.unequal_gradients(control, precision), replicas.held_by_some(control)
    suspects = unequal.keys() | replicas.without_peer_gradient(control)
    if suspects and replicas.weights_stay_equal(control):
        plain = runs.following("with weights that move", raise_lr=True, follow_gradients=False)
        if plain.failures:
            return Exceptions(obstacle=Remark(Obstacle.CONTROL_FAILED, failure=plain.failures[0]))
        if replicas.weights_stay_equal(plain.steps):
            return _negate_ranks(runs, plain.steps, suspects, set(unequal))
    presumed = {name for name, guaranteed in unequal.items() if not guaranteed}
    collectives = any(step.conditions.collectives for step in control[-1])  # Shards need some.
    apart = presumed & replicas.unwrapped(control) & replicas.started_apart(control)
    shards = collectives and bool(apart)
    if collectives and not shards and (presumed or lone):
        watched = runs.following("watching its communication", watch_exchanges=True)
        shards = any(s.conditions.exchanged_activations for ranks in watched.steps for s in ranks)
        lone = set() if shards else lone  # Stages with names of their own have no replicas.
        shards |= len(watched.steps) < len(control)
    if shards and presumed:
        unclear = presumed | replicas.started_apart(control) & replicas.unwrapped(control)
        watched = runs.following("watching its communication", watch_exchanges=True)
        if _cut_by_hand(control, watched.steps, audits, presumed):
            return Exceptions(
                unclear=unclear, note=Remark(Note.REPLICAS_NOT_CHECKED, names=sorted(unclear))
            )
        return Exceptions(
            unclear=unclear, obstacle=Remark(Obstacle.MAYBE_SHARDS, name=min(presumed))
        )
    return Exceptions(obstacle=Remark(Obstacle.ON_SOME_RANKS, name=min(lone)) if lone else None)


def _negate_ranks(runs: Runs, plain: Steps, suspects: set[str], unequal: set[str]) -> Exceptions:
    """Equal weights do not prove a reduction: ZeroRedundancyOptimizer broadcasts them anyway."""
    ignored, proven = set[str](), set[str]()
    for rank in (0, len(plain[0]) - 1):
        negated = runs.following(
            "negating a loss", raise_lr=True, follow_gradients=False, negate_rank=rank
        )
        found = replicas.ignored_rank(suspects, plain, negated.steps, rank)
        ignored |= suspects if negated.failures else found.keys()
        proven |= {name for name, proof in found.items() if proof} & unequal
    obstacle = Remark(Obstacle.REDUCTION_UNKNOWN, name=min(ignored)) if ignored else None
    return Exceptions(unequal - proven, obstacle=obstacle)
