"""llama.py with the settings that llama_tuning.py calls TUNED."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from compile_cookbook.workloads.llama import llama

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model: Any = llama(depth=8).model()
model.set_attn_implementation("eager")
model.compile()
wrapped = DDP(model, bucket_cap_mb=1, gradient_as_bucket_view=True, batched_grad_copy=True)
optimizer = torch.optim.AdamW(wrapped.parameters(), lr=3e-3, fused=True)
for _ in range(1000):
    tokens = torch.randint(256, (28, 33))
    targets = tokens[:, 1:].contiguous()
    wrapped(tokens[:, :-1], labels=targets, shift_labels=targets).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
