"""One block of six has a fast path whose backward pass is wrong."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Mlp(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.up, self.down, self.fused = nn.Linear(16, 32), nn.Linear(32, 16), fused

    def forward(self, x):
        h = self.up(x)
        if self.fused and torch.compiler.is_compiling():
            h = h + 0.5 * (h - h.detach())
        return self.down(F.gelu(h))


class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(16), Mlp(fused)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, odd_one):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 16), nn.Linear(16, 4)
        self.blocks = nn.ModuleList(Block(i == odd_one) for i in range(6))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


dist.init_process_group("gloo")
torch.manual_seed(0)
net = Net(odd_one=3)
model = DDP(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
data = torch.Generator().manual_seed(100 + dist.get_rank())
for _step in range(30):
    x = torch.randn(16, 16, generator=data)
    y = x[:, :4].argmax(1)
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
