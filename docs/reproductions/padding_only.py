import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
labels = torch.full((8,), -100)  # All padding, so their mean is 0 / 0.
for _ in range(3):
    optimizer.zero_grad()
    scores = model(torch.randn(8, 16))
    total, count = nn.functional.cross_entropy(scores, labels, reduction="sum"), (labels >= 0).sum()
    mean = total / count.clamp(min=1 if "--fix" in sys.argv else 0)
    (scores.square().mean() + mean).backward()
    optimizer.step()
