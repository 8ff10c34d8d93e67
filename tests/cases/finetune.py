"""Start from weights that an earlier, compiled job saved."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(F.gelu(self.hidden(x)))


dist.init_process_group("gloo")
torch.manual_seed(0)
saved = torch.compile(Net()).state_dict()
net = Net()
net.load_state_dict(saved, strict=False)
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
