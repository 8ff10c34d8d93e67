import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
rows = torch.randn(64, 16)
sampler = DistributedSampler(rows) if "--fix" in sys.argv else None
net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(rows, batch_size=8, sampler=sampler):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
