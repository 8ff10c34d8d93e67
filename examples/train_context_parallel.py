"""Every sequence divided over the ranks, with an all-to-all around attention, in one graph.

    torchrun --standalone --nproc-per-node=2 train_context_parallel.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.nn.parallel import DistributedDataParallel as DDP

WORDS, LENGTH, WIDTH, HEADS = 32, 64, 128, 8


# begin recipe
# Needs: `model`, `optimizer`, an initialised process group, and `batches` of tokens and
# targets that are the same on every rank. The model takes position_ids, and calls
# F.scaled_dot_product_attention with no attn_mask.


def split_attention(group: Any) -> None:
    plain_attention = F.scaled_dot_product_attention

    def exchange(x: Tensor, scatter: int, gather: int) -> Tensor:
        pieces = torch.stack(x.chunk(group.size(), scatter))
        received = all_to_all_single_autograd(pieces, None, None, group)
        return torch.cat(received.unbind(), gather)

    def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        # Dimension 1 has the heads, and dimension 2 has the sequence.
        q, k, v = (exchange(x, 1, 2) for x in (q, k, v))
        return exchange(plain_attention(q, k, v, **options), 2, 1)

    F.scaled_dot_product_attention = attention  # type: ignore[assignment]


# end recipe


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(self.norm(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        query, key, value = heads.chunk(3, 1)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens: Tensor, position_ids: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions(position_ids)))


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    model: nn.Module = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1)  # All ranks read the same batches.
    texts = torch.randint(1, 3, (10, 8, LENGTH + 1), device=device).cumsum(-1) % WORDS
    batches = [(text[:, :-1], text[:, 1:]) for text in texts]

    # begin recipe
    split_attention(dist.group.WORLD)
    model.compile(fullgraph=True)
    model = DDP(model)

    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step, (tokens, targets) in enumerate(batches):
        own = torch.arange(tokens.size(1), device=tokens.device).chunk(ranks)[rank]
        logits = model(tokens[:, own], position_ids=own[None]).flatten(0, 1)
        total = F.cross_entropy(logits, targets[:, own].flatten(), reduction="sum")
        loss = total * ranks / (targets != -100).sum()  # DDP divides by ranks.
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    # end recipe

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
