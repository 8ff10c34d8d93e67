import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.hidden(x).tanh())


torch.distributed.init_process_group("gloo")
net = Net()
ema = {name: weight.detach().clone() for name, weight in net.named_parameters()}
model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    for name, weight in model.module.named_parameters():
        if name in ema:
            ema[name].lerp_(weight.detach(), 0.1)
