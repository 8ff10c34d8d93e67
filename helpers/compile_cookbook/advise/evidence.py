"""For each change, this module decides whether the runs so far give a reason to try it."""

from collections.abc import Callable
from dataclasses import dataclass

from ..core.formats.advice import Candidate, Row
from ..core.placements import Times
from ..report.sentences import events
from .plans import Plan, Script

# A change that can only shorten one part of a step is tried if that part is at least this large.
_WORTH_TRYING = 0.02


@dataclass(frozen=True)
class Seen:
    """What is known about the best plan so far."""

    script: Script
    plan: Plan
    row: Row
    times: list[Times]  # It is empty if nothing is timed.
    on_gpus: bool


Reason = tuple[bool, str]  # Whether to try the change, and why or why not.


def _if_large(seen: Seen, part: str, words: str) -> Reason:
    if not seen.row.breakdown:
        return False, "only timing can show whether it helps"
    share = seen.row.breakdown.share(part)
    is_large = share >= _WORTH_TRYING
    return is_large, f"{words} takes {'' if is_large else 'only '}{share:.1%} of a step"


def _dynamic(seen: Seen) -> Reason:
    causes = (events.about_recompile(one) for facts in seen.row.ranks for one in facts.recompiles)
    if events.CHANGING_SHAPE in causes:
        return True, "a changing shape caused a recompile"
    return False, "no changing shape caused a recompile"


def _fullgraph(seen: Seen) -> Reason:
    """With fullgraph=True, Dynamo records two kinds of operation that otherwise break the graph."""
    kinds = {events.about_break(one) for facts in seen.row.ranks for one in facts.breaks}
    if not kinds:
        return False, "there is no graph break for it to remove"
    if kinds <= {events.READS_A_VALUE, events.SHAPE_FROM_VALUES}:
        return True, "it can record every operation that now breaks the graph"
    return False, "one of the graph breaks would become an error"


def _attention(seen: Seen) -> Reason:
    """Plain attention keeps a matrix that grows with the square of a sequence's length."""
    if not any(target.has_sdpa for target in seen.script.sites.targets):
        return False, "the script trains no transformers model that uses sdpa"
    if seen.on_gpus or seen.script.emulates_cuda:
        return False, "it is only for jobs that train on CPUs"
    if not seen.row.breakdown:
        return False, "only timing can show whether it helps"
    return True, "the model uses sdpa, which can be the slower kind of attention on a CPU"


def _loss(seen: Seen) -> Reason:
    return _if_large(seen, "eager", "eager code")


def _fused(seen: Seen) -> Reason:
    return _if_large(seen, "optimizer", "the optimizer")


def _compiled_optimizer(seen: Seen) -> Reason:
    if Candidate.FUSED in seen.plan.changes or any(
        o.is_fused for o in seen.script.sites.optimizers
    ):
        return False, "the optimizer is fused"
    if any(times.rate_changes for times in seen.times):
        return (
            False,
            "the learning rate is a Python number that changes, so the step would recompile",
        )
    return _fused(seen)


def _communication(seen: Seen) -> Reason:
    if not seen.script.sites.wrappers:
        return False, "the script does not use DDP"
    return _if_large(seen, "communication", "communication that is not overlapped")


def _buckets(seen: Seen) -> Reason:
    wanted, wrappers = seen.script.bucket_megabytes * 2**20, seen.script.sites.wrappers
    if wrappers and all(
        min(one.bucket_bytes, one.gradient_bytes) < 1.5 * wanted for one in wrappers
    ):
        return False, "DDP's buckets are small already"
    return _communication(seen)


def _bucket_views(seen: Seen) -> Reason:
    if any(wrapper.has_views for wrapper in seen.script.sites.wrappers):
        return False, "the script has them already"
    return _communication(seen)


def _mode(seen: Seen, *, for_launches: bool) -> Reason:
    if not (seen.on_gpus and seen.times and seen.script.backend == "inductor"):
        return False, "it needs Inductor on a GPU"
    if Candidate.REDUCE_OVERHEAD in seen.plan.changes:
        return False, "another mode was kept"
    if any(times.waits_for_launches for times in seen.times):
        return for_launches, "the GPU waits for its kernels to be launched"
    if for_launches:
        return False, "the GPU does not wait for its kernels to be launched"
    return _if_large(seen, "compiled", "compiled code")


# The changes are tried in this order. Those that alter the graphs come first, because the best
# choice for the others depends on the graphs.
REASONS: dict[Candidate, Callable[[Seen], Reason]] = {
    Candidate.FULLGRAPH: _fullgraph,
    Candidate.DYNAMIC: _dynamic,
    Candidate.BUCKETS: _buckets,
    Candidate.ATTENTION: _attention,  # It gains little while the model is one graph.
    Candidate.FUSED: _fused,
    Candidate.COMPILED_OPTIMIZER: _compiled_optimizer,
    Candidate.BUCKET_VIEWS: _bucket_views,
    Candidate.LOSS: _loss,
    Candidate.REDUCE_OVERHEAD: lambda seen: _mode(seen, for_launches=True),
    Candidate.MAX_AUTOTUNE: lambda seen: _mode(seen, for_launches=False),
}
