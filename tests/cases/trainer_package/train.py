"""Run as a module: torchrun -m trainer_package.train"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from .model import Net

dist.init_process_group("gloo")
torch.manual_seed(0)
net = Net()
model = DDP(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
data = torch.Generator().manual_seed(100 + dist.get_rank())
for _step in range(30):
    x = torch.randn(16, 16, generator=data)
    y = x[:, :4].argmax(1)
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
