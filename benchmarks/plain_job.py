"""The job of `common.train` with nothing watching, for torchrun.

The first argument is a new file. With `--fault`, one block computes something else when compiled.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from compile_cookbook.workloads import small_transformer

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
workload = small_transformer()
plain = workload.model()
if "--fault" in sys.argv:
    plain.get_submodule("blocks.1").register_forward_hook(
        lambda block, inputs, output: output * (1.1 if torch.compiler.is_compiling() else 1)
    )
model = DistributedDataParallel(torch.compile(plain, backend="aot_eager"))
optimizer = workload.optimizer(model.parameters())
for step in range(5):
    inputs, targets = workload.batch(2 * step + rank, workload.batch_size)
    workload.loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
