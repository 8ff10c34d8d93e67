import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
model = fully_shard(torch.compile(net, backend="aot_eager"))
with torch.no_grad():
    model(torch.randn(8, 16))  # A baseline. The root's weights stay gathered.
if "--fix" in sys.argv:
    model.reshard()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
