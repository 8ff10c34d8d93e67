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
labels = torch.full((8,), -100)  # Every label is padding, so the mean over them is 0 / 0.
for _ in range(3):
    optimizer.zero_grad()
    scores = model(torch.randn(8, 16))
    loss = nn.functional.cross_entropy(scores, labels)
    (loss + scores.square().mean()).backward()
    optimizer.step()
