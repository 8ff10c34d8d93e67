"""DDP with CUDA graphs and gradient accumulation.

    torchrun --standalone --nproc-per-node=2 train_cuda_graphs.py

It takes a GPU for each rank if there are enough. On CPUs it trains, with no CUDA graphs.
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
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    points = torch.randn(10, 2, 32, 128, device=device)
    loader = [[(x, x[:, :10].argmax(1)) for x in step] for step in points]

    # begin recipe
    # Needs: `model`, on this rank's GPU, its `optimizer`, an initialised process group,
    # and a `loader` that gives each step's list of micro-batches.

    model.compile(mode="reduce-overhead")
    model = DDP(model)
    for parameter in model.parameters():  # No replay overwrites these gradients.
        parameter.grad = torch.zeros_like(parameter)

    for step, micro_batches in enumerate(loader):
        for count, (inputs, targets) in enumerate(micro_batches, start=1):
            torch.compiler.cudagraph_mark_step_begin()
            with nullcontext() if count == len(micro_batches) else model.no_sync():
                loss = F.cross_entropy(model(inputs), targets)
                (loss / len(micro_batches)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    # end recipe

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
