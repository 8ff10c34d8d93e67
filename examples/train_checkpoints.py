"""Saving and resuming a compiled FSDP2 model. Run it twice: the second run carries on.

    torchrun --standalone --nproc-per-node=2 train_checkpoints.py --checkpoint checkpoint

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer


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
# Needs: `model`, whose repeated blocks are in model.layers, this rank's `device`,
# `path`, the pathlib.Path of the checkpoint's folder, and a process group.


def save(model: nn.Module, optimizer: Optimizer, step: int, path: Path) -> None:
    """Save a checkpoint. Call this on every rank, between two steps."""
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "step": step}, checkpoint_id=path)


def load(model: nn.Module, optimizer: Optimizer, path: Path) -> int:
    """Load a checkpoint on every rank, and return the number of finished steps."""
    weights, moments = get_state_dict(model, optimizer)
    state: dict = {"model": weights, "optimizer": moments, "step": 0}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return state["step"]


# end recipe


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save in")
    path = parser.parse_args().checkpoint
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    model = Net().to(device)

    # begin recipe
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in model.layers:
        layer.compile()
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    done = load(model, optimizer, path) if path and (path / ".metadata").exists() else 0
    # end recipe

    for step in range(done, done + 10):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        points = torch.randn(32, 128, device=device)
        loss = F.cross_entropy(model(points), points[:, :10].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    if path:
        save(model, optimizer, done + 10, path)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
