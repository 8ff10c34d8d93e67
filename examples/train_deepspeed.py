"""DeepSpeed ZeRO 2: initialize, then engine.compile().

    pip install deepspeed ninja
    torchrun --standalone --nproc-per-node=2 train_deepspeed.py

It needs a GPU for each rank, or no GPU at all: CUDA_VISIBLE_DEVICES= keeps it on CPUs.
"""

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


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
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 500_000},
    }

    # begin recipe
    # Needs: `model`, its `optimizer`, and `config`, your DeepSpeed configuration.

    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.compile()
    # end recipe

    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    for step in range(10):
        points = torch.randn(32, 128, device=engine.device)
        loss = F.cross_entropy(engine(points), points[:, :10].argmax(1))
        engine.backward(loss)
        engine.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
