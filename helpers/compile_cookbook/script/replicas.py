"""Which tensors of a script are replicas, where no wrapper says so or their gradients differ."""

from dataclasses import dataclass, field

from ..core.results import Obstacle, Remark
from ..judge import replicas
from ..judge.replicas import Steps
from .runs import Runs


@dataclass(frozen=True)
class Exceptions:
    reduced_later: set[str] = field(default_factory=set)  # By the optimizer itself.
    unclear: set[str] = field(default_factory=set)  # They may be shards that were cut by hand.
    obstacle: Remark | None = None


def find_exceptions(runs: Runs, control: Steps) -> Exceptions:
    """A script whose replicas have equal gradients has none, and needs no further run."""
    unequal, lone = replicas.unequal_gradients(control), replicas.held_by_some(control)
    communicated = any(s.conditions.optimizer_communicated for ranks in control for s in ranks)
    if unequal and communicated and replicas.weights_stay_equal(control):
        return _try_the_optimizer(runs, set(unequal), last_rank=len(control[0]) - 1)
    presumed = {name for name, guaranteed in unequal.items() if not guaranteed}
    collectives = any(step.conditions.collectives for step in control[-1])  # Shards need some.
    apart = presumed & replicas.unwrapped(control) & replicas.started_apart(control)
    shards = collectives and bool(apart or presumed & replicas.updated_by_some(control))
    if collectives and not shards and (presumed or lone):
        watched = runs.following("watching its communication", watch_exchanges=True)
        shards = any(s.conditions.exchanged_activations for ranks in watched.steps for s in ranks)
        lone = set() if shards else lone  # Stages with names of their own have no replicas.
        shards |= len(watched.steps) < len(control)
    if shards and presumed:
        unclear = presumed | replicas.started_apart(control) & replicas.unwrapped(control)
        return Exceptions(
            unclear=unclear, obstacle=Remark(Obstacle.MAYBE_SHARDS, name=min(presumed))
        )
    return Exceptions(obstacle=Remark(Obstacle.ON_SOME_RANKS, name=min(lone)) if lone else None)


def _try_the_optimizer(runs: Runs, unequal: set[str], last_rank: int) -> Exceptions:
    """Equal weights do not prove a reduction: ZeroRedundancyOptimizer broadcasts them anyway."""
    plain = runs.following("trying its optimizer", nonzero_lr=True)
    if not replicas.weights_stay_equal(plain.steps):
        return Exceptions()
    negated = runs.following(
        "negating one rank's gradients", nonzero_lr=True, negate_rank=last_rank
    )
    ignored = replicas.ignored_gradients(plain.steps, negated.steps, last_rank)
    if ignored is None:
        return Exceptions(unequal, obstacle=Remark(Obstacle.REDUCTION_UNKNOWN, name=min(unequal)))
    return Exceptions(unequal - ignored)
