"""DDP on sequences of changing length, compiled once, with any recompile made an error.

    torchrun --standalone --nproc-per-node=2 train_recompiles.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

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
    def __init__(self, width: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def cross_entropy_of_sequences(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    model: nn.Module = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    loss_fn = cross_entropy_of_sequences
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    sequences = (torch.randn(8, length, 128, device=device) for length in range(16, 26))
    batches = ((points, points[..., :10].argmax(-1)) for points in sequences)

    # begin recipe
    # Needs: `model`, its `optimizer`, `batches` of inputs and targets, a `loss_fn`,
    # and an initialised process group.

    model.compile()
    model = DDP(model)
    for step, (inputs, targets) in enumerate(batches):
        torch._dynamo.mark_dynamic(inputs, 1)  # The dimension whose size changes.
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outputs = model(inputs)
        loss = loss_fn(outputs, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    # end recipe

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
