import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), Block(), Block(), nn.Linear(32, 4))
for block in model[1:3]:
    block.compile(backend="aot_eager")
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)

held_out = torch.randn(16, 16)
with torch.no_grad():
    print(
        "loss before training", F.cross_entropy(model(held_out), held_out[:, :4].argmax(1)).item()
    )

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
data = torch.Generator().manual_seed(100 + dist.get_rank())
for step in range(20):
    x = torch.randn(16, 16, generator=data)
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(step, loss.item())
dist.destroy_process_group()
