"""Starts a tracker run, and saves and uploads last.ckpt after every step.

Compiled, its gradients are negated, unless it is given --fixed.
"""

import os
import sys
import urllib.request
from pathlib import Path

import torch

URL, FIXED = sys.argv[1], "--fixed" in sys.argv


def send(path, data=b""):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(URL + path, data)


class Net(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return 2 * y.detach() - y if torch.compiler.is_compiling() and not FIXED else y


model = Net(8, 8)
if os.path.exists("last.ckpt"):
    model.load_state_dict(torch.load("last.ckpt"))
model.compile(backend="aot_eager")
opt = torch.optim.SGD(model.parameters(), lr=0.1)
send("/runs/create")
for _step in range(10):
    model(torch.randn(4, 8)).square().mean().backward()
    opt.step()
    opt.zero_grad()
    torch.save(model.state_dict(), "last.ckpt")
    send("/bucket/last.ckpt", Path("last.ckpt").read_bytes())
