"""The Llama of llama_tuning.py in a DDP script that nobody has tuned."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from compile_cookbook.workloads.llama import llama

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = llama(depth=8).model()
wrapped = DDP(model)
optimizer = torch.optim.AdamW(wrapped.parameters(), lr=3e-3)
for _ in range(1000):
    tokens = torch.randint(256, (28, 33))
    logits = wrapped(tokens[:, :-1]).logits
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
