import torch
from torch import nn


class WarmUp(nn.Linear):
    def forward(self, x):
        self.seen += 1
        return super().forward(x) * self.seen / 100


torch.distributed.init_process_group("gloo")
net = WarmUp(16, 4)
net.register_buffer("seen", torch.tensor(0.0))
net.compile(backend="aot_eager")
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
