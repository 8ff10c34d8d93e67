import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    empty = torch.tensor(int(step == 2 and torch.distributed.get_rank() == 1))
    if "--fix" in sys.argv:
        torch.distributed.all_reduce(empty)
    if empty:
        continue
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
torch.distributed.all_reduce(torch.ones(1))  # The epoch's mean loss.
