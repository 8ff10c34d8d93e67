"""transformers' Trainer: pass the uncompiled model, and set torch_compile=True.

    pip install transformers 'accelerate>=1.14'
    torchrun --standalone --nproc-per-node=2 train_hf_trainer.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments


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


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = Net()

    def forward(self, points: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.net(points), labels)}


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    torch.manual_seed(0)
    points = torch.randn(640, 128)
    data = [{"points": point, "labels": point[:10].argmax()} for point in points]
    model = Classifier()
    options: dict = {
        "use_cpu": not use_gpus,
        "per_device_train_batch_size": 32,
        "learning_rate": 1e-3,
        "num_train_epochs": 1,
        "ddp_find_unused_parameters": False,
        "save_strategy": "no",
        "report_to": "none",
    }

    # begin recipe
    # Needs: `model`, which is not compiled and returns its loss, a data set `data`,
    # and `options`, a dict of your other training arguments.

    arguments = TrainingArguments("output", torch_compile=True, **options)
    trainer = Trainer(model, arguments, train_dataset=data)
    done = trainer.train()
    # end recipe

    trainer.accelerator.print(f"step {done.global_step - 1}: loss {done.training_loss:.3f}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
