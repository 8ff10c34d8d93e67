import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
torch._functorch.config.activation_memory_budget = 1.0 if "--fix" in sys.argv else 0.0
net = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.5), nn.Linear(64, 1))
model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
