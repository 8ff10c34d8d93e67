"""A small causal language model, and a language that it starts to learn within five steps."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .workload import Workload

VOCABULARY = 256
MAX_LENGTH = 64
_WORDS_IN_USE = 32
_LAYERS = {
    "attention": ["blocks.*.attention"],
    "colwise": [f"blocks.*.attention.{name}" for name in ("query", "key", "value")]
    + ["blocks.*.mlp.up"],
    "rowwise": ["blocks.*.attention.out", "blocks.*.mlp.down"],
    "mlp": ["blocks.*.mlp"],
    "blocks": ["blocks"],
}


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # The number of heads is inferred from the shape, because tensor parallelism divides it.
        query, key, value = (
            projection(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        return self.out(self.attend(query, key, value).transpose(1, 2).flatten(2))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute attention. This is a method so that context parallelism can replace it."""
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = MLP(width)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Transformer(nn.Module):
    def __init__(
        self, width: int, depth: int, heads: int, dropout: float, tied: bool, length: int = 0
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(max(MAX_LENGTH, length), width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.tokens.weight = self.head.weight

    def forward(self, tokens: Tensor, position_ids: Tensor | None = None) -> Tensor:
        x = self.tokens(tokens)
        if self.positions is not None:  # A later pipeline stage has none.
            if position_ids is None:
                position_ids = torch.arange(tokens.size(1), device=tokens.device)
            x = x + self.positions(position_ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def counting_batch(index: int, size: int, length: int = 32) -> tuple[Tensor, Tensor]:
    """Return sequences that count up by one or, a tenth of the time, by two."""
    strides = 1 + (torch.rand(size, length + 1) < 0.1).long()
    tokens = (torch.randint(_WORDS_IN_USE, (size, 1)) + strides.cumsum(1)) % _WORDS_IN_USE
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def next_token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def small_transformer(
    *,
    width: int = 128,
    depth: int = 4,
    heads: int = 4,
    dropout: float = 0.0,
    tied: bool = False,
    sequence_length: int = 32,
) -> Workload:
    """Return the default workload.

    At its default size it has 0.87M parameters, or 3.3 MiB, which is well past DDP's first bucket
    of 1 MiB.
    """
    return Workload(
        partial(Transformer, width, depth, heads, dropout, tied, sequence_length),
        partial(counting_batch, length=sequence_length),
        next_token_loss,
        name="small",
        heads=heads,
        blocks=depth,
        sequence_length=sequence_length,
        layers=_LAYERS,
    )
