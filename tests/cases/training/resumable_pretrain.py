"""Train a sharded model, saving after each epoch and resuming from the last checkpoint."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--folder", default="pretrain_ckpt")
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(128, 16)
data = TensorDataset(inputs, inputs[:, :4].tanh())
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
model = fully_shard(torch.compile(net, backend="aot_eager"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def snapshot(done):
    weights, moments = (
        get_state_dict(model, optimizer)
        if args.fixed
        else (model.state_dict(), optimizer.state_dict())
    )
    return {"model": weights, "optimizer": moments, "done": done}


first = 0
if os.path.isdir(args.folder):
    state = snapshot(0)
    dcp.load(state, checkpoint_id=args.folder)
    if args.fixed:
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    first = state["done"]

for epoch in range(first, args.epochs):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    dcp.save(snapshot(epoch + 1), checkpoint_id=args.folder)
    print(f"epoch {epoch}: loss {loss.item():.4f}")
dist.destroy_process_group()
