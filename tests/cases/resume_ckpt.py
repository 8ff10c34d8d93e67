"""Resume from ckpt.pt if it is there, and save after every step, keeping the last two copies."""

import glob
import os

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


dist.init_process_group("gloo")
torch.manual_seed(0)
net = Net()
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
start = 0
if os.path.exists("ckpt.pt"):
    saved = torch.load("ckpt.pt")
    net.load_state_dict(saved["model"])
    if "optimizer" in saved:
        optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
model = DDP(torch.compile(net, backend="aot_eager"))
for step in range(start, start + 1000):
    torch.manual_seed(2 * step + dist.get_rank())
    x, y = torch.randn(8, 16), torch.randint(4, (8,))
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(state, "ckpt.pt")
        torch.save(state, f"step-{step + 1:06}.pt")
        for old in sorted(glob.glob("step-*.pt"))[:-2]:
            os.remove(old)
dist.destroy_process_group()
