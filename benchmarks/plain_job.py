"""The job of `common.train` with nothing watching, for torchrun. The argument is a new file."""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from compile_cookbook.workloads import small_transformer

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
workload = small_transformer()
model = DistributedDataParallel(torch.compile(workload.model(), backend="aot_eager"))
optimizer = workload.optimizer(model.parameters())
for step in range(5):
    inputs, targets = workload.batch(2 * step + rank, workload.batch_size)
    workload.loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
