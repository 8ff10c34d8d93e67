"""Accelerate: compile in place, then prepare.

    pip install 'accelerate>=1.14'
    torchrun --standalone --nproc-per-node=2 train_accelerate.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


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
    accelerator = Accelerator(cpu=not use_gpus)
    torch.manual_seed(0)
    points = torch.randn(640, 128)
    loader = DataLoader(TensorDataset(points, points[:, :10].argmax(1)), batch_size=32)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())

    # begin recipe
    # Needs: `model`, its `optimizer`, a data `loader`, and an `accelerator`.

    model.compile()
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    # end recipe

    for step, (inputs, targets) in enumerate(loader):
        loss = F.cross_entropy(model(inputs), targets)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step}: loss {loss.item():.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
