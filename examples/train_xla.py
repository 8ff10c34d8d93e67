"""XLA: shard the batch with SPMD, and compile the whole step.

    pip install torch==2.9.0 torch-xla==2.9.0
    PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 python train_xla.py

One process drives every device. On a TPU, leave the two variables out.
"""

import numpy as np
import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.distributed.spmd as xs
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

    # begin recipe
    # Needs: `model`, a classifier that is still on the CPU.

    torch_xla.runtime.use_spmd()  # Call this before any tensor is on an XLA device.
    devices = torch_xla.runtime.global_runtime_device_count()
    mesh = xs.Mesh(np.arange(devices), (devices,), ("data",))
    model.to(torch_xla.device())
    optimizer = torch.optim.AdamW(model.parameters())

    @torch_xla.compile(full_graph=True)
    def train_step(inputs: Tensor, targets: Tensor) -> Tensor:
        # Give one entry for each dimension. Only the batch dimension is divided.
        xs.mark_sharding(inputs, mesh, ("data", None))
        xs.mark_sharding(targets, mesh, ("data",))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss

    # end recipe

    for step in range(10):
        points = torch.randn(32 * devices, 128)
        batch = (tensor.to(torch_xla.device()) for tensor in (points, points[:, :10].argmax(1)))
        print(f"step {step}: loss {train_step(*batch).item():.3f}")


if __name__ == "__main__":
    main()
