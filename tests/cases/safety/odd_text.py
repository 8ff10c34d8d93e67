"""Users' text in names, errors and file names."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

Path(os.fsdecode(b"caf\xe9.log")).write_text("a Latin-1 name, as an old data set has")
open("<img src=x onerror=alert(1)>.txt", "w").close()
model = nn.ModuleDict({"<script>alert(2)</script>]]>\x1b[31m[bold]$x$": nn.Linear(4, 4)})
layer = next(iter(model.values()))
layer.compile(backend="aot_eager")
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _step in range(5):
    layer(torch.randn(4, 4)).square().mean().backward()
    opt.step()
    opt.zero_grad()
    if "--raise" in sys.argv:
        raise ValueError("</pre><script>alert(3)</script> ]]> \x00 \x1b[2J {{7*7}} ```")
