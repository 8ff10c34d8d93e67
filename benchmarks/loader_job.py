"""A small job of which a check asks every question. It has a DataLoader, saves, and resumes.

The first argument is a new file, through which the ranks find each other.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from compile_cookbook.workloads import small_transformer

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
workload, checkpoint, first = small_transformer(), Path(sys.argv[1]).with_name("last.pt"), 0
# A run that was stopped leaves its file behind, so the run that resumes needs another one.
meeting = f"file://{sys.argv[1]}{'-resumed' if checkpoint.exists() else ''}"
dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=size)
torch.manual_seed(0)
plain = workload.model()
plain.compile(backend="aot_eager")
model = DistributedDataParallel(plain)
optimizer = workload.optimizer(model.parameters())
if checkpoint.exists():
    weights, state, first = torch.load(checkpoint)
    plain.load_state_dict(weights)
    optimizer.load_state_dict(state)
data = TensorDataset(*workload.batch(0, 64))
sampler = DistributedSampler[int](data)
for epoch in range(first, 2):
    sampler.set_epoch(epoch)
    for inputs, targets in DataLoader(data, batch_size=8, sampler=sampler):
        workload.loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        torch.save((plain.state_dict(), optimizer.state_dict(), epoch + 1), checkpoint)
    dist.barrier()
dist.destroy_process_group()
