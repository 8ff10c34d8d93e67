import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
compiled = torch.compile(net, backend="aot_eager")
model = nn.parallel.DistributedDataParallel(compiled)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    x = torch.randn(8, 16, requires_grad=True)
    scores = net(x) if "--fix" in sys.argv else compiled(x)
    (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    (model(torch.randn(8, 16)).mean() + slope.square().mean()).backward()
    optimizer.step()
