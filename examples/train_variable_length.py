"""A small Llama on batches whose length changes with the step and the rank.

    pip install transformers
    torchrun --standalone --nproc-per-node=2 train_variable_length.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import LlamaConfig, LlamaForCausalLM

# begin recipe
# Needs: `model`, a decoder from transformers on this rank's device, and an
# initialised process group.


def loss_of(model: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
    torch._dynamo.mark_dynamic(tokens, 1)  # Dimension 1 is the length.
    logits = model(tokens, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


# end recipe


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    config = LlamaConfig.from_dict({"vocab_size": 32, "num_hidden_layers": 1, **sizes})
    model: nn.Module = LlamaForCausalLM(config)
    model.to(device)

    # begin recipe
    model.compile()
    model = DDP(model)
    # end recipe

    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    for step in range(10):
        length = int(torch.randint(12, 64, ()))
        text = torch.randint(1, 3, (8, length), device=device).cumsum(1) % 32
        loss = loss_of(model, text[:, :-1].contiguous(), text[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
