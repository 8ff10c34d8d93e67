import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(32, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.gelu(self.hidden(x)))


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # Each rank has its own data.
model = Net()
wrapper = DDP(model)
model = torch.compile(wrapper.module, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(1000):
    inputs = torch.randn(16, 32)
    loss = F.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
