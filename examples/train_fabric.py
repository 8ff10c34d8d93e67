"""Fabric: compile in place, then setup.

    pip install lightning
    torchrun --standalone --nproc-per-node=2 train_fabric.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import lightning as L
import torch
import torch.nn.functional as F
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
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    fabric = L.Fabric(
        accelerator="cuda" if torch.cuda.device_count() >= ranks else "cpu",
        devices=ranks,
        num_nodes=int(os.environ["WORLD_SIZE"]) // ranks,
        strategy="ddp",
    )
    fabric.launch()
    torch.manual_seed(0)
    points = torch.randn(640, 128)
    loader = DataLoader(TensorDataset(points, points[:, :10].argmax(1)), batch_size=32)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())

    # begin recipe
    # Needs: `model`, its `optimizer`, and `fabric`, after its launch() call.

    model.compile()
    model, optimizer = fabric.setup(model, optimizer)
    # end recipe

    for step, (inputs, targets) in enumerate(fabric.setup_dataloaders(loader)):
        loss = F.cross_entropy(model(inputs), targets)
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        fabric.print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
