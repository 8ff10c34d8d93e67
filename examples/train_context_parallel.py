"""Every sequence divided over the ranks, with an all-to-all around attention, in one graph.

    torchrun --standalone --nproc-per-node=2 train_context_parallel.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.nn.parallel import DistributedDataParallel as DDP

WORDS, LENGTH, WIDTH, HEADS = 32, 64, 128, 8


# begin recipe
def exchange(x: Tensor, scatter: int, gather: int) -> Tensor:
    group = dist.group.WORLD
    assert group is not None
    pieces = torch.stack(x.chunk(group.size(), scatter))
    return torch.cat(all_to_all_single_autograd(pieces, None, None, group).unbind(), gather)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each is (batch, heads, this rank's part of the sequence, width)."""
    query, key, value = (exchange(x, 1, 2) for x in (query, key, value))
    return exchange(F.scaled_dot_product_attention(query, key, value, is_causal=True), 2, 1)


# end recipe


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(self.norm(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        return x + self.out(attention(*heads.chunk(3, 1)).transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions(positions)))


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    model: nn.Module = Net().to(device)

    # begin recipe
    model.compile(fullgraph=True)
    model = DDP(model)
    positions = torch.arange(LENGTH, device=device).chunk(dist.get_world_size())[dist.get_rank()]
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1)  # All ranks read the same batch, and each takes its own positions.
    for step in range(10):
        text = torch.randint(1, 3, (8, LENGTH + 1), device=device).cumsum(1) % WORDS
        logits = model(text[:, positions], positions)
        # A mean is right only because every rank has as many tokens that count.
        loss = F.cross_entropy(logits.flatten(0, 1), text[:, positions + 1].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
