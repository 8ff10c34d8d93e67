"""Train on documents with masked prompts, accumulating four micro-batches a step."""

import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

FIXED, ACCUMULATE = "--fixed" in sys.argv, 4

dist.init_process_group("gloo")
torch.manual_seed(0)
data = []
for prompt in torch.randint(1, 23, (256,)):
    tokens = torch.randint(40, (24,))
    data.append(
        {"tokens": tokens, "labels": tokens.roll(-1).masked_fill(torch.arange(24) < prompt, -100)}
    )
loader = iter(DataLoader(data, batch_size=2, sampler=DistributedSampler(data)))
net = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 40))
net.compile(backend="aot_eager")
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

while batches := list(itertools.islice(loader, ACCUMULATE)):
    counts = torch.tensor([(batch["labels"] != -100).sum() for batch in batches], dtype=torch.float)
    dist.all_reduce(counts)
    counts /= dist.get_world_size()
    for batch, count in zip(batches, counts, strict=True):
        scores = model(batch["tokens"]).flatten(0, 1)
        total = F.cross_entropy(scores, batch["labels"].flatten(), reduction="sum")
        (total / (counts.sum() if FIXED else count * ACCUMULATE)).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
