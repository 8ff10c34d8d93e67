import sys

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dense, self.table = nn.Linear(16, 4), nn.Embedding(10, 4, sparse=True)

    def forward(self, points: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense, rows = self.dense(points), self.table(ids)
        return dense + (rows * 1 if "--fix" in sys.argv else rows)


torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(torch.compile(Net(), backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    model(torch.randn(8, 16), torch.randint(10, (8,))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
