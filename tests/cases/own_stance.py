"""A correct script with a --no-compile switch built on set_stance."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.b(torch.tanh(self.a(x)))


torch.compiler.set_stance("force_eager" if "--no-compile" in sys.argv else "default")
dist.init_process_group("gloo")
torch.manual_seed(0)
model = DDP(torch.compile(Net(), backend="aot_eager"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(1 + dist.get_rank())
for _step in range(100):
    x, y = torch.randn(8, 16), torch.randint(4, (8,))
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
