import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
net = torch.compile(torch.nn.Linear(16, 1), backend="aot_eager")
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0 or "--fix" in sys.argv:
        dist.barrier()
    optimizer.zero_grad()
