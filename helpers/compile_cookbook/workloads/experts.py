"""A mixture of experts in one process, which is what expert parallelism must agree with."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import UsageError
from .layers import Patterns, find_layers
from .workload import Workload


class MixtureOfExperts(nn.Module):
    """Each token goes to two experts. Their weights are stacked along the first dimension."""

    top_k = 2

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * width) * (3 * width) ** -0.5)
        self.down = nn.Parameter(torch.randn(experts, 2 * width, width) * (6 * width) ** -0.5)

    def forward(self, x: Tensor) -> Tensor:
        # Every expert sees every token, so that this shares no routing code with a recipe.
        scores = self.router(x).float().softmax(-1)
        top_scores, top_experts = scores.topk(self.top_k)
        gates = torch.zeros_like(scores).scatter(-1, top_experts, top_scores)
        outputs = [F.gelu(x @ up) @ down for up, down in zip(self.up, self.down, strict=True)]
        return (torch.stack(outputs, -1) * gates.unsqueeze(-2)).sum(-1)


def _model(build: Callable[[], nn.Module], patterns: Patterns, experts: int) -> nn.Module:
    model = build()
    if not (names := find_layers(model, patterns)["mlp"]):
        raise UsageError(
            f"experts={experts} replaces each block's feed-forward module, and none was found. "
            f'Name them, as in Workload(..., layers={{"mlp": "blocks.*.mlp"}}).'
        )
    for name in names:
        layers = (one for one in model.get_submodule(name).modules() if isinstance(one, nn.Linear))
        model.set_submodule(name, MixtureOfExperts(next(layers).in_features, experts))
    return model


def with_experts(workload: Workload, experts: int) -> Workload:
    """Return `workload` with each block's feed-forward module replaced by a mixture of experts."""
    # The other roles may name layers of the modules that are replaced.
    kept = ("blocks", "attention", "before_blocks", "after_blocks")
    return replace(
        workload,
        model=partial(_model, workload.model, workload.layers, experts),
        layers={role: names for role, names in workload.layers.items() if role in kept},
    )
