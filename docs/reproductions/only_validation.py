import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))
compiled = torch.compile(net, backend="aot_eager")
model = nn.parallel.DistributedDataParallel(compiled if "--fix" in sys.argv else net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    with torch.no_grad():
        print("validation", compiled(torch.ones(8, 16)).mean().item())
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
