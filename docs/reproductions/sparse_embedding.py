import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.table = nn.Linear(16, 4), nn.Embedding(10, 4, sparse=True)

    def forward(self, points, ids):
        return self.dense(points) + self.table(ids)


torch.distributed.init_process_group("gloo")
net = Net()
net.compile(backend="aot_eager")
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16), torch.randint(10, (8,))).square().mean().backward()
    optimizer.step()
