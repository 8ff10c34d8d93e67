"""Sharded weights that are gathered inside the compiled graph, so the model is one graph.

    torchrun --standalone --nproc-per-node=2 train_in_graph.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor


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
    model = Net().to(device)

    # begin recipe
    # Needs: `model`, on this rank's `device`, and an initialised process group.

    def gathered(name: str) -> property:
        """Return a property that all-gathers the parameter each time it is read."""
        return property(
            lambda module: (
                module._parameters[name]
                .redistribute(placements=[Replicate()])
                .to_local(grad_placements=[Partial("avg")])
            )
        )

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    shards = {
        p: nn.Parameter(distribute_tensor(p.detach(), mesh, [Shard(0)]), p.requires_grad)
        for p in model.parameters()
    }
    # Give each module its shards, and a subclass that reads them through properties.
    for module in model.modules():
        if own := dict(module.named_parameters(recurse=False)):
            for name, parameter in own.items():
                module.register_parameter(name, shards[parameter])
            properties = {name: gathered(name) for name in own}
            module.__class__ = type(type(module).__name__, (type(module),), properties)
    del shards  # Its keys would keep the whole weights in memory.
    model.compile(fullgraph=True)
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    for step in range(10):
        points = torch.randn(32, 128, device=device)
        loss = F.cross_entropy(model(points), points[:, :10].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
