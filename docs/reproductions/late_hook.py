import sys

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
net = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4))
if "--fix" in sys.argv:
    torch._dynamo.config.skip_nnmodule_hook_guards = False
model = nn.parallel.DistributedDataParallel(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    if step == 1:
        net[0].register_forward_hook(lambda module, inputs, output: output.relu())
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
