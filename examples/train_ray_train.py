"""Ray Train: compile in place in the worker, then prepare_model.

    pip install 'ray[train]'
    python train_ray_train.py

It takes a GPU for each of two workers if there are enough, and otherwise runs on CPUs.
"""

import os
import tempfile
from unittest import mock

import ray
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_model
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


def train() -> None:
    device = get_device()
    torch.manual_seed(0)
    model: nn.Module = Net()

    # begin recipe
    # Needs: `model`. Put these lines in the training function, not in the driver.

    model.compile()
    model = prepare_model(model)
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


def main() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Without a dashboard, Ray's API server only collects usage statistics. It asks cloud metadata
    # addresses even when those are turned off, so this script does not start it.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_cpus=2, include_dashboard=False)
    scaling = ScalingConfig(num_workers=2, use_gpu=torch.cuda.device_count() >= 2)
    with tempfile.TemporaryDirectory() as storage:
        TorchTrainer(
            train, scaling_config=scaling, run_config=RunConfig(storage_path=storage)
        ).fit()
    ray.shutdown()


if __name__ == "__main__":
    main()
