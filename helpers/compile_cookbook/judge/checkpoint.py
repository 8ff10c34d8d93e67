"""Whether a checkpoint gave the plain model the weights that the ranks had trained."""

import torch

from ..core.recording import Checkpoint, Recording
from ..core.results import CheckpointFault, Remark
from .assemble import assemble, seen_from


def checkpoint_fault(checkpoint: Checkpoint, run: Recording, rank: int) -> Remark | None:
    if checkpoint.problem:
        return checkpoint.problem
    ranks = run.steps[checkpoint.step - 1] if checkpoint.step <= len(run.steps) else []
    trained = seen_from(rank, assemble([step.weights for step in ranks]))
    for name, loaded in checkpoint.weights.items():
        weight = trained[name].load() if name in trained else None
        if loaded.layout.shard and weight is not None:
            own = ranks[rank].weights.get(name)
            weight = own.values.load() if own and own.values else None
        if weight is None or not (loaded.values and torch.equal(loaded.values.load(), weight)):
            return Remark(CheckpointFault.VALUES, name=name)
    return None
