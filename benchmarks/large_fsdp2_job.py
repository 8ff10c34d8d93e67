"""Three steps of an MLP under FSDP2, compiled layer by layer. Its arguments: WIDTH DEPTH."""

import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

width, depth = map(int, sys.argv[1:])


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.05 * torch.tanh(self.linear(x))


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential()
for _ in range(depth):
    model.append(block := Block())
    block.compile(backend="aot_eager")
    fully_shard(block)
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
torch.manual_seed(1 + dist.get_rank())
for _ in range(3):
    nn.functional.mse_loss(model(torch.randn(4, width)), torch.randn(4, width)).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
