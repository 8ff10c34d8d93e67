"""Lightning: compile the network in place, in configure_model.

    pip install lightning
    torchrun --standalone --nproc-per-node=2 train_lightning.py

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


# begin recipe
# Needs: `net`, your network, a data `loader`, and a Lightning `trainer`.


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def configure_model(self) -> None:
        self.net.compile()  # Compile the network, and not the LightningModule.

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        inputs, targets = batch
        loss = F.cross_entropy(self.net(inputs), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


# end recipe


def main() -> None:
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    torch.manual_seed(0)
    points = torch.randn(640, 128)
    loader = DataLoader(TensorDataset(points, points[:, :10].argmax(1)), batch_size=32)
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= ranks else "cpu",
        devices=ranks,
        num_nodes=int(os.environ["WORLD_SIZE"]) // ranks,
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    net = Net()

    # begin recipe
    trainer.fit(Classifier(net), loader)
    # end recipe

    trainer.print(f"step {trainer.global_step - 1}: loss {trainer.callback_metrics['loss']:.3f}")


if __name__ == "__main__":
    main()
