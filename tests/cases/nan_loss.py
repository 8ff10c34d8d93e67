"""The loss is NaN from step 1 (the second labels are all padding)."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.b(torch.tanh(self.a(x)))


dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(torch.randn(512, 16), torch.randint(4, (512,)), torch.full((512,), -100))
loader = DataLoader(
    data,
    batch_size=8,
    sampler=DistributedSampler(data),
    num_workers=2,
    persistent_workers=True,
    multiprocessing_context="fork",
)
net = Net()
model = DDP(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for x, y, extra in loader:
    logits = model(x)
    loss = F.cross_entropy(logits, y) + 0.1 * F.cross_entropy(logits, extra)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        torch.save(net.state_dict(), "ckpt.pt")
dist.destroy_process_group()
