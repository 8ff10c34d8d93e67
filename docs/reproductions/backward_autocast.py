import torch
from torch import nn


class Distances(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Linear(16, 4)
        self.centres = nn.Parameter(200 + torch.randn(8, 4))

    def forward(self, x):
        shift = self.shift(x)
        with torch.autocast("cpu", enabled=False):  # bf16 cannot tell 200.1 from 200.4.
            points = 200 + shift.float()
            return 2 * points @ self.centres.T - self.centres.square().sum(1)


torch.distributed.init_process_group("gloo")
net = Distances()
net.compile(backend="aot_eager")
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        scores = model(torch.randn(32, 16))
    nn.functional.cross_entropy(scores, torch.randint(8, (32,))).backward()
    optimizer.step()
