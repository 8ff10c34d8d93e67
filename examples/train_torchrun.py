r"""DDP under torchrun, with a checkpoint that a restarted job resumes from.

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone --nproc-per-node=2 \
        --max-restarts=3 train_torchrun.py --checkpoint checkpoint.pt

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP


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
    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from and to save to")
    path = parser.parse_args().checkpoint
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    net = Net().to(device)
    optimizer = torch.optim.AdamW(net.parameters())

    def train_step(model: nn.Module, step: int) -> None:
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        points = torch.randn(32, 128, device=device)
        loss = F.cross_entropy(model(points), points[:, :10].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # begin recipe
    # Needs: `net`, on this rank's device, its `optimizer`, your own `train_step`,
    # the checkpoint's `path` (a Path, or None), and an initialised process group.

    done = 0
    if path and path.exists():
        saved = torch.load(path, map_location="cpu")
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]

    net.compile()
    model = DDP(net)

    for step in range(done, 10):
        train_step(model, step)  # Train through the wrapper, and save what is inside it.
        if path and dist.get_rank() == 0:
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step + 1}, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)  # A kill cannot leave half a file.
    # end recipe

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
