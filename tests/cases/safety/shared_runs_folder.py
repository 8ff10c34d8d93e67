"""Writes into runs/NAME. Other jobs write into runs/ at the same time."""

import os
import sys
import time

import torch

os.makedirs(f"runs/{sys.argv[1]}", exist_ok=True)
model = torch.nn.Linear(8, 8)
model.compile(backend="aot_eager")
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _step in range(10):
    time.sleep(0.5)  # data loading
    model(torch.randn(4, 8)).square().mean().backward()
    opt.step()
    opt.zero_grad()
    torch.save(model.state_dict(), f"runs/{sys.argv[1]}/last.pt")
