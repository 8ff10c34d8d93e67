"""Activation checkpointing: checkpoint each block, compile, then wrap.

    torchrun --standalone --nproc-per-node=2 train_activation_checkpointing.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel as DDP


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(x)))


class Net(nn.Module):
    def __init__(self, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    model: Any = Net().to(device)

    # begin recipe
    # Needs: `model`, whose repeated blocks are in the nn.ModuleList model.layers,
    # and an initialised process group.

    for index, layer in enumerate(model.layers):
        model.layers[index] = checkpoint_wrapper(layer)
    model.compile(fullgraph=True)
    model = DDP(model)
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    for step in range(10):
        points = torch.randn(32, 128, device=device)
        loss = F.cross_entropy(model(points), points[:, :10].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
