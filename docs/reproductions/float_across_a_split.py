import sys

import torch
from torch import nn


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale  # A second value makes Dynamo treat it as an input.
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) * torch.full_like(x, 1.0).bernoulli_(1 - self.scale) / (1 - self.scale)
        return x


torch.distributed.init_process_group("gloo")
dynamic = False if "--fix" in sys.argv else None
blocks = [torch.compile(Scaled(s), backend="aot_eager", dynamic=dynamic) for s in (0.1, 0.2)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 512)).square().mean().backward()
    optimizer.step()
