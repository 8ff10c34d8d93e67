"""A loss that weights every token equally, over all ranks and accumulated micro-batches.

    torchrun --standalone --nproc-per-node=2 train_loss_normalization.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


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


# begin recipe
# Needs: `model`, on this rank's device, and an initialised process group.


@torch.compile
def share_of_the_loss(logits: Tensor, targets: Tensor, count: Tensor) -> Tensor:
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return total * dist.get_world_size() / count


def backward(model: DDP, micro_batches: list[list[Tensor]]) -> Tensor:
    # A target of -100 is padding, which the loss ignores.
    count = torch.stack([(targets != -100).sum() for _, targets in micro_batches]).sum()
    dist.all_reduce(count)
    losses = []
    for number, (inputs, targets) in enumerate(micro_batches, start=1):
        model.require_backward_grad_sync = number == len(micro_batches)
        losses.append(share_of_the_loss(model(inputs), targets, count))
        losses[-1].backward()
    return torch.stack(losses).detach().sum()


# end recipe


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    points = torch.randn(160, 16, 128)
    padding = torch.arange(16) >= torch.randint(1, 17, (160, 1))
    data = TensorDataset(points, points[..., :10].argmax(-1).masked_fill(padding, -100))
    batches = iter(DataLoader(data, batch_size=4, sampler=DistributedSampler[int](data)))
    model: Any = Net(depth=2).to(device)

    # begin recipe
    model.compile()
    model = DDP(model)
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10):
        micro_batches = [[tensor.to(device) for tensor in next(batches)] for _ in range(2)]
        loss = backward(model, micro_batches)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
