"""A mixture of experts with two on each rank, routed by all-to-all, with one graph for a block.

    torchrun --standalone --nproc-per-node=2 train_expert_parallel.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single, all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

# begin recipe
# Needs: `model`, on this rank's device, and a one-dimensional `mesh` of all ranks.
# Each block in model.layers has a mixture of experts, block.moe, with a linear router,
# a number top_k, and the experts' weights stacked in the parameters up and down.


class ExpertParallel(nn.Module):
    def __init__(self, moe: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self.router, self.top_k, self.group = moe.router, moe.top_k, mesh.get_group()
        up, down = (distribute_tensor(w, mesh, [Shard(0)]) for w in (moe.up, moe.down))
        self.up: Any = nn.Parameter(up)
        self.down: Any = nn.Parameter(down)

    def forward(self, x: Tensor) -> Tensor:
        tokens, group, top_k = x.flatten(0, -2), self.group, self.top_k
        gates, chosen = self.router(tokens).softmax(-1).topk(top_k)
        order = chosen.flatten().argsort(stable=True)

        # Tell every rank how many tokens to expect, and send them.
        counts = F.one_hot(chosen.flatten(), self.router.out_features).sum(0)
        arriving = all_to_all_single(counts, None, None, group)
        send = counts.view(group.size(), -1).sum(1).tolist()
        rows = arriving.view(group.size(), -1).tolist()
        receive, sizes = [sum(row) for row in rows], [n for row in rows for n in row]
        mine = all_to_all_single_autograd(tokens[order // top_k], receive, send, group)

        # The tokens arrive sorted by sender, and then by expert. Any size may be 0.
        up, down = self.up.to_local(), self.down.to_local()
        pieces = list(mine.split(sizes))
        for expert in range(len(up)):
            own = slice(expert, None, len(up))
            outputs = F.gelu(torch.cat(pieces[own]) @ up[expert]) @ down[expert]
            pieces[own] = outputs.split(sizes[own])

        back = all_to_all_single_autograd(torch.cat(pieces), send, receive, group)
        mixed = back[order.argsort()].unflatten(0, (-1, top_k)) * gates.unsqueeze(-1)
        return mixed.sum(1).view_as(x)


# end recipe


class MixtureOfExperts(nn.Module):
    """The router and the weights of all experts, before they are divided among the ranks."""

    top_k = 2

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 2 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, 2 * width, width) / (2 * width) ** 0.5)


class Block(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.moe: nn.Module = MixtureOfExperts(width, experts)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.moe(x)


class Net(nn.Module):
    def __init__(self, experts: int, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(width, experts) for _ in range(depth))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = Net(experts=2 * mesh.size()).to(device)

    # begin recipe
    experts: set[nn.Parameter] = set()
    for block in model.layers:
        block.moe = moe = ExpertParallel(block.moe, mesh)
        experts |= {moe.up, moe.down}
        block.compile(fullgraph=True)
        fully_shard(block, mesh=mesh, ignored_params=experts)
    fully_shard(model, mesh=mesh, ignored_params=experts)
    for weight in experts:  # FSDP2 averages the other gradients over the ranks.
        weight.register_hook(lambda gradient: gradient / mesh.size())
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    for step in range(10):
        points = torch.randn(32, 128, device=device)
        loss = F.cross_entropy(model(points), points[:, :10].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
