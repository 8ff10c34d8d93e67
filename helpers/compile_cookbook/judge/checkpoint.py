"""Whether a checkpoint gave the plain model the weights that the ranks had trained."""

from collections.abc import Sequence

import torch

from ..core.formats.results import CheckpointFault, Remark
from ..core.recording import Checkpoint, Recording
from .assemble import assemble, seen_from


def is_sharded(checkpoint: Checkpoint) -> bool:
    return any(record.layout.shard for record in checkpoint.weights.values())


def checkpoint_fault(
    checkpoints: Sequence[Checkpoint | None], run: Recording, rank: int
) -> Remark | None:
    """Say what is wrong with the checkpoint of `rank`, or return None if nothing is.

    This takes every rank's checkpoint, because a sharded tensor needs all of its shards.
    """
    own = checkpoints[rank]
    assert own is not None
    if own.problem:
        return own.problem
    ranks = run.steps[own.step - 1] if own.step <= len(run.steps) else []
    trained = seen_from(rank, assemble([step.weights for step in ranks]))
    tables = [one.weights if one and one.step == own.step else {} for one in checkpoints]
    for name, saved in seen_from(rank, assemble(tables)).items():
        have, want = saved.load(), trained[name].load() if name in trained else None
        if have is None or want is None or not (saved.covered and torch.equal(have, want)):
            return Remark(CheckpointFault.VALUES, name=name)
    return None
