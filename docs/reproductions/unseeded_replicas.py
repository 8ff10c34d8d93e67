import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.compile(torch.nn.Linear(16, 1), backend="aot_eager")
if "--fix" in sys.argv:
    for weight in model.parameters():
        dist.broadcast(weight.detach(), src=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    (model(torch.randn(8, 16)).square().mean() / dist.get_world_size()).backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
    optimizer.step()
