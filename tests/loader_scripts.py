"""Training scripts with a DataLoader, as a user might write them: one loop, with lines replaced."""

import textwrap

TEMPLATE = """\
import copy, os, random, sys
{first}
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils import data as D

FAULT = "--fixed" not in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
points = torch.randn(96, 16)
dataset = D.TensorDataset(points, points[:, :4].argmax(1))
{dataset}
sampler = {sampler}
loader = {loader}
net = {net}
{wrap}
optimizer = {optimizer}
first = 0
{setup}
for epoch in range(first, {epochs}):
    {new_epoch}
    for index, (x, y) in enumerate(loader):
        {loss}
        {update}
    {epoch_end}
"""
STEP = "loss.backward()\noptimizer.step()\noptimizer.zero_grad()\n"
COMPILE = "net.compile(backend='eager')\n"
DEFAULTS = {
    "first": "",
    "dataset": "",
    "sampler": "D.DistributedSampler(dataset)",
    "loader": "D.DataLoader(dataset, batch_size=8, sampler=sampler)",
    "net": "nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))",
    "wrap": COMPILE + "model = DDP(net)",
    "optimizer": "torch.optim.AdamW(model.parameters(), lr=1e-2)",
    "setup": "",
    "epochs": "2",
    "new_epoch": "sampler.set_epoch(epoch)",
    "loss": "loss = F.cross_entropy(model(x), y)",
    "update": STEP,
    "epoch_end": "",
}


def write(directory, name="train.py", **parts):
    text = TEMPLATE
    for key, value in (DEFAULTS | parts).items():
        (line,) = (line for line in TEMPLATE.splitlines() if f"{{{key}}}" in line)
        indent = line[: len(line) - len(line.lstrip())]
        value = textwrap.indent(textwrap.dedent(value).strip(), indent).lstrip()
        text = text.replace(f"{{{key}}}", value)
    (path := directory / name).write_text(text)
    return path
