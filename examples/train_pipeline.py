"""A pipeline with one stage on each rank, compiled block by block, under the 1F1B schedule.

    torchrun --standalone --nproc-per-node=2 train_pipeline.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(x)))


class Net(nn.Module):
    def __init__(self, width: int = 128, depth: int = 8) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.head: nn.Module = nn.Linear(width, 10)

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
    model = Net()

    # begin recipe
    # Needs: `model`, with its blocks in model.layers and its last layer in model.head,
    # this rank's `device`, and an initialised process group.

    rank, stages = dist.get_rank(), dist.get_world_size()
    for index, layer in enumerate(model.layers):
        if index * stages // len(model.layers) == rank:
            layer.compile(fullgraph=True)
        else:
            model.layers[index] = nn.Identity()
    if rank < stages - 1:
        model.head = nn.Identity()
    stage = PipelineStage(model.to(device), rank, stages, device)
    schedule = Schedule1F1B(stage, n_microbatches=2 * stages, loss_fn=F.cross_entropy)
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1)  # The first and the last stage must read the same batch.
    for step in range(10):
        points = torch.randn(16 * stages, 128, device=device)
        losses: list[Tensor] = []
        inputs = [points] if stage.is_first else []
        targets = points[:, :10].argmax(1) if stage.is_last else None
        schedule.step(*inputs, target=targets, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        if stage.is_last:
            print(f"step {step}: loss {torch.stack(losses).mean().item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
