"""Training scripts as a user might write them: one plain loop, with lines replaced."""

import textwrap

from compile_cookbook.script.check import run_request
from compile_cookbook.script.request import ScriptRequest

TEMPLATE = """\
import os, random, sys, time
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 32), nn.Linear(32, 4)
        {layers}

    def forward(self, x):
        x = F.gelu(self.first(x))
        {forward}
        return self.last(x)

def fast(module, **options):
    return torch.compile(module, backend="{backend}", **options)

def loss_of(model):
    x = torch.randn(8, 16, generator=data)
    {data}
    return F.cross_entropy(model(x), x[:, :4].argmax(1))

{start}
rank = int(os.environ["RANK"])
{seed}
data = torch.Generator().manual_seed(rank)
net = Net()
{wrap}
{optimizer}
for step in range({steps}):
    {loop}
"""

DEFAULTS = {
    "layers": "",
    "forward": "",
    "backend": "aot_eager",
    "data": "",
    "start": "dist.init_process_group('gloo')",
    "seed": "torch.manual_seed(0)",
    "wrap": "model = DDP(fast(net))",
    "optimizer": "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)",
    "steps": "1000",
    "loop": "loss_of(model).backward()\noptimizer.step()\noptimizer.zero_grad()",
}


def write(directory, **parts):
    text = TEMPLATE
    for name, value in (DEFAULTS | parts).items():
        (line,) = (line for line in TEMPLATE.splitlines() if f"{{{name}}}" in line)
        indent = line[: len(line) - len(line.lstrip())]
        value = textwrap.indent(textwrap.dedent(value).strip(), indent).lstrip()
        text = text.replace(f"{{{name}}}", value)
    (path := directory / "train.py").write_text(text)
    return path


def check(path, args=(), *, find_cause=False, **options):
    """`check_script`, except that it searches for a cause only if the test is about that."""
    request = ScriptRequest.of(
        path, args, **{"world_size": 2, "steps": 3, "timeout": 240} | options
    )
    return run_request(request, find_cause=find_cause)
