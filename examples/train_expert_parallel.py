"""A mixture of experts with two on each rank, routed by all-to-all, in one graph a block.

    torchrun --standalone --nproc-per-node=2 train_expert_parallel.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single, all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

TOP_K, EXPERTS_PER_RANK = 2, 2


class Block(nn.Module):
    def __init__(self, width: int, mesh: DeviceMesh) -> None:
        super().__init__()
        experts, self.group = EXPERTS_PER_RANK * mesh.size(), mesh.get_group()
        self.router = nn.Linear(width, experts)
        self.experts = nn.ParameterDict()
        for name, shape in {"up": (width, 2 * width), "down": (2 * width, width)}.items():
            stacked = torch.randn(experts, *shape) / shape[0] ** 0.5
            self.experts[name] = nn.Parameter(distribute_tensor(stacked, mesh, [Shard(0)]))

    def forward(self, x: Tensor) -> Tensor:
        gates, chosen = self.router(x).softmax(-1).topk(TOP_K)
        order = chosen.flatten().argsort(stable=True)
        counts = F.one_hot(chosen.flatten(), self.router.out_features).sum(0)
        sizes = (
            all_to_all_single(counts, None, None, self.group).view(-1, EXPERTS_PER_RANK).tolist()
        )
        send, receive = (
            counts.view(-1, EXPERTS_PER_RANK).sum(1).tolist(),
            [sum(row) for row in sizes],
        )
        arrived = all_to_all_single_autograd(x[order // TOP_K], receive, send, self.group)
        done = self.run_experts(arrived, [size for row in sizes for size in row])
        back = all_to_all_single_autograd(done, send, receive, self.group)
        return x + (back[order.argsort()].unflatten(0, (-1, TOP_K)) * gates.unsqueeze(-1)).sum(1)

    def run_experts(self, arrived: Tensor, sizes: list[int]) -> Tensor:
        """Tokens arrive by sender, and within that by expert. Any size may be 0."""
        up, down = self.experts["up"].to_local(), self.experts["down"].to_local()
        pieces = list(arrived.split(sizes))
        for expert in range(EXPERTS_PER_RANK):
            own = slice(expert, None, EXPERTS_PER_RANK)
            outputs = F.gelu(torch.cat(pieces[own]) @ up[expert]) @ down[expert]
            pieces[own] = outputs.split(sizes[own])
        return torch.cat(pieces)


class Net(nn.Module):
    def __init__(self, mesh: DeviceMesh, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(width, mesh) for _ in range(depth))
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
    model = Net(mesh).to(device)

    # begin recipe
    # Each of these is a DTensor that is sharded by expert.
    experts = {p for name, p in model.named_parameters() if ".experts." in name}
    for layer in model.layers:
        layer.compile(fullgraph=True)
        fully_shard(layer, mesh=mesh, ignored_params=experts)
    fully_shard(model, mesh=mesh, ignored_params=experts)
    for weight in experts:
        weight.register_hook(lambda gradient: gradient / mesh.size())
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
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
