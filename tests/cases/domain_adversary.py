import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

parser = argparse.ArgumentParser()
parser.add_argument("--strength", type=float, default=1.0)
args = parser.parse_args()


@torch.library.custom_op("adapt::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


reverse.register_fake(lambda x: torch.empty_like(x))
reverse.register_autograd(lambda ctx, grad: -args.strength * grad)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.label, self.domain = nn.Linear(16, 32), nn.Linear(32, 4), nn.Linear(32, 2)

    def forward(self, x):
        h = self.body(x).tanh()
        return self.label(h), self.domain(reverse(h))


dist.init_process_group("gloo")
torch.manual_seed(0)
model = DDP(torch.compile(Net()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.Generator().manual_seed(100 + dist.get_rank())

for step in range(10):
    x = torch.randn(16, 16, generator=data)
    label, domain = model(x)
    loss = F.cross_entropy(label, x[:, :4].argmax(1)) + F.cross_entropy(
        domain, (x[:, -1] > 0).long()
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 5 == 0:
        print(step, loss.item())
dist.destroy_process_group()
