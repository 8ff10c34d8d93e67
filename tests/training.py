"""A tiny workload, and a DDP loop with places to plant a fault."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from compile_cookbook import Cookbook, Workload


class Net(nn.Module):
    def __init__(self, middle=nn.GELU):
        super().__init__()
        self.first = nn.Linear(16, 32)
        self.middle = middle()
        self.second = nn.Linear(32, 32)
        self.last = nn.Linear(32, 4)

    def forward(self, x):
        return self.last(torch.tanh(self.second(self.middle(self.first(x)))))


def points(index, size):
    x = torch.randn(size, 16)
    return x, x[:, :4].argmax(1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def tiny(model=Net, **options):
    return Workload(model, points, F.cross_entropy, **options)


def compile_then_wrap(model, job):
    return DDP(torch.compile(model, backend=job.backend))


def nothing(model, job, step):
    pass


def train(job, prepare=compile_then_wrap, before_step=nothing, after_step=nothing, skip_step=None):
    dist.init_process_group(job.dist_backend, timeout=job.timeout)
    plain = job.model()
    model = prepare(plain, job)
    optimizer = job.optimizer(model.parameters())
    for step, (inputs, targets) in enumerate(job.batches(), start=1):
        with job.autocast():
            loss = job.loss(model(inputs), targets)
        loss.backward()
        before_step(plain, job, step)
        if step != skip_step:
            optimizer.step()
        after_step(plain, job, step)
        job.record(model, loss)
        optimizer.zero_grad()
    dist.destroy_process_group()


def check(function=train, *, settings=None, **options):
    """Check `function(job, **options)` on two CPU ranks, as a variant, so that it never raises."""
    book = Cookbook("tests", device="cpu", backend="aot_eager", steps=4, model=tiny(), timeout=120)
    return book.check("case", partial(function, **options), recommended=False, **(settings or {}))


def culprit(result):
    assert result.verdict == "mismatch", repr(result)
    found = result.culprit
    assert f"step {found.step} on rank {found.rank}" in result.reason
    assert found.name in result.reason
    return found.step, found.rank, found.kind, found.name
