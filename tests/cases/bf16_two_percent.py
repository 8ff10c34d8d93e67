"""A fast path, taken only under compile, scales every gradient by 1.02. bf16 and Inductor."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        logits = self.b(torch.tanh(self.a(x))).float()
        if torch.compiler.is_compiling():
            logits = logits + 0.02 * (logits - logits.detach())
        return logits


dist.init_process_group("gloo")
torch.manual_seed(0)
model = DDP(torch.compile(Net()))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(1 + dist.get_rank())
for _step in range(100):
    x, y = torch.randn(8, 16), torch.randint(4, (8,))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
