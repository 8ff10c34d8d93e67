"""A model from transformers under DDP. It has random weights, so nothing is downloaded.

    pip install transformers
    torchrun --standalone --nproc-per-node=2 train_real_models.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import LlamaConfig, LlamaForCausalLM


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig.from_dict({"vocab_size": 256, "use_cache": False, **sizes, **heads})
    torch.manual_seed(0)

    # begin recipe
    # Needs: `config`, a LlamaConfig, `device`, which is this rank's torch.device, and
    # an initialised process group.

    model: nn.Module = LlamaForCausalLM(config)
    model.to(device)
    model.compile()
    model = DDP(model)
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    for step in range(10):
        tokens = (torch.randint(32, (8, 1)) + torch.arange(32)).to(device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
