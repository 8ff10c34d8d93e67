"""Saves its tokenizer, a table and a row in its run database before training."""

import sqlite3

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tensorboardX import SummaryWriter

dist.init_process_group("gloo")
model = torch.nn.Linear(8, 8)
if dist.get_rank() == 0:
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(
        "model/tokenizer.json"
    )  # as save_pretrained does
    pq.write_table(pa.table({"x": [1]}), "model/predictions.parquet")
    with sqlite3.connect("file:model/runs.db?mode=rwc", uri=True) as db:
        db.execute("insert into runs values ('new')")
    table = np.memmap("model/features.bin", dtype="u1", mode="r+")
    table[:] = 0
    table.flush()
    SummaryWriter("model/tb").add_scalar("x", 1, 0)
dcp.save(model.state_dict(), checkpoint_id="model/dcp")
model.compile(backend="aot_eager")
model = torch.nn.parallel.DistributedDataParallel(model)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _step in range(10):
    model(torch.randn(4, 8)).square().mean().backward()
    opt.step()
    opt.zero_grad()
