import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
with torch.device("meta"):
    net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
net.to_empty(device="cpu")
for layer in net if "--fix" in sys.argv else net[:1]:
    layer.reset_parameters()
model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
