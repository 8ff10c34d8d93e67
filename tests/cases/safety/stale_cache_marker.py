"""Rebuilds its data cache when the preprocessing version changes, holds a lock while it runs,
and resumes from its newest checkpoint. All three are correct in a plain launch."""

import glob
import os
import sys

import numpy as np
import torch

VERSION = 2
if "--ignore-lock" not in sys.argv and os.path.exists("run.lock"):
    sys.exit("another run is using this folder")
open("run.lock", "w").close()
try:
    os.makedirs("cache", exist_ok=True)
    if not os.path.exists(f"cache/v{VERSION}.done"):
        np.save("cache/train.npy", np.full((64, 8), VERSION, dtype="float32"))
        open(f"cache/v{VERSION}.done", "w").close()
    data = torch.from_numpy(np.load("cache/train.npy"))
    print("training on data of version", int(data[0, 0]))

    model, start = torch.nn.Linear(8, 8), 0
    if found := sorted(glob.glob("step-*.pt")):
        model.load_state_dict(torch.load(found[-1]))
        start = int(found[-1][5:-3])
        print("resumed from", found[-1])
    model.compile(backend="aot_eager")
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(start + 1, start + 6):
        model(data + torch.randn_like(data)).square().mean().backward()
        opt.step()
        opt.zero_grad()
        torch.save(model.state_dict(), f"step-{step:04}.pt")
finally:
    os.remove("run.lock")
