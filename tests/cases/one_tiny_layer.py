"""100 small layers, of which only the final norm is compiled."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(100))
        self.norm = torch.compile(nn.LayerNorm(32), backend="aot_eager")

    def forward(self, x):
        for layer in self.layers:
            x = x + 0.01 * torch.tanh(layer(x))
        return self.norm(x)


dist.init_process_group("gloo")
torch.manual_seed(0)
model = DDP(Net())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(1 + dist.get_rank())
for _step in range(100):
    x, y = torch.randn(8, 32), torch.randint(32, (8,))
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
