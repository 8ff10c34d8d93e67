"""DDP with gradient accumulation, bf16 autocast and clipping.

    torchrun --standalone --nproc-per-node=2 train_training_loop.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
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
    model: nn.Module = Net().to(device)
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    loader = [(x, x[:, :10].argmax(1)) for x in torch.randn(20, 32, 128, device=device)]

    # begin recipe
    # Needs: `model` and a `loader` of (inputs, targets), both on this rank's `device`,
    # and an initialised process group.

    model.compile()
    model = DDP(model)
    optimizer = torch.optim.AdamW(model.parameters())
    accumulate = 2  # The number of micro-batches in each step.
    for index, (inputs, targets) in enumerate(loader):
        is_last = (index + 1) % accumulate == 0
        with nullcontext() if is_last else model.no_sync():
            with torch.autocast(device.type, torch.bfloat16):
                loss = F.cross_entropy(model(inputs), targets)
            (loss / accumulate).backward()
        if is_last:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {index // accumulate}: loss {loss.item():.3f}")
    # end recipe

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
