"""Train a regressor with SGD."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
net.compile(backend="aot_eager")
model = DDP(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(1 + dist.get_rank())
for _ in range(20):
    x = torch.randn(8, 16)
    F.mse_loss(model(x), x[:, :4]).backward()
    optimizer.step()
    if FIXED:
        optimizer.zero_grad()
dist.destroy_process_group()
