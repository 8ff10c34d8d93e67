import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
for index in (0, 1) if "--fix" in sys.argv else (1,):
    net[index] = torch.compile(net[index], backend="aot_eager")
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
