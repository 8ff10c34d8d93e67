import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.hidden(x).tanh())


torch.distributed.init_process_group("gloo")
model = Net()
model.compile(backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 16)).square().mean()
    (loss / torch.distributed.get_world_size()).backward()
    for weight in model.parameters():
        torch.distributed.all_reduce(weight.grad)
    optimizer.step()
