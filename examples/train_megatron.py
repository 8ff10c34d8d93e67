"""Megatron's tensor-parallel layers, with each block compiled as one graph.

    pip install megatron-core
    torchrun --standalone --nproc-per-node=2 train_megatron.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel
from torch import Tensor, nn

# begin recipe
# Needs: `model`, whose model.layers are blocks like this one, built after
# Megatron's parallel_state.initialize_model_parallel has been called.


class Block(nn.Module):
    def __init__(self, width: int, config: ModelParallelConfig) -> None:
        super().__init__()
        shared = {"config": config, "init_method": nn.init.xavier_normal_, "bias": True}
        self.up = tensor_parallel.ColumnParallelLinear(
            width, 4 * width, disable_grad_reduce=True, **shared
        )
        self.down = tensor_parallel.RowParallelLinear(
            4 * width, width, input_is_parallel=True, skip_bias_add=False, **shared
        )

    def forward(self, x: Tensor) -> Tensor:
        # This makes the all-reduce that disable_grad_reduce took out of the layer.
        group = self.up.tp_group
        copied = tensor_parallel.copy_to_tensor_model_parallel_region(x, group)
        return x + self.down(F.gelu(self.up(copied)[0]))[0]


# end recipe


class Net(nn.Module):
    def __init__(self, config: ModelParallelConfig, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(width, config) for _ in range(depth))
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
    size = dist.get_world_size()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=size)
    config = ModelParallelConfig(tensor_model_parallel_size=size, use_cpu_initialization=True)
    torch.manual_seed(0)
    model = Net(config).to(device)

    # begin recipe
    # The row-parallel layer issues a warning, which would break the graph.
    torch._dynamo.config.ignore_logger_methods.add(warnings.warn)
    for layer in model.layers:
        layer.compile(fullgraph=True)
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1)  # Tensor-parallel ranks share a batch.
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
