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
net.compile(backend="aot_eager")
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    x = torch.randn(8, 16, requires_grad=True)
    scores = net(x)
    (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    (model(torch.randn(8, 16)).mean() + slope.square().mean()).backward()
    optimizer.step()
