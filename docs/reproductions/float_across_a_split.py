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
net = nn.Sequential(Scaled(0.1), Scaled(0.2))
for block in net:
    block.compile(backend="aot_eager")
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 512)).square().mean().backward()
    optimizer.step()
