"""LoRA on a small Llama with random weights: checkpointed, compiled by block, under DDP.

    pip install peft
    torchrun --standalone --nproc-per-node=2 train_lora.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import LlamaConfig, LlamaForCausalLM


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
    config = LlamaConfig.from_dict({"vocab_size": 32, "num_hidden_layers": 4, **sizes})
    config.use_cache = False
    base = LlamaForCausalLM(config)

    # begin recipe
    # Needs: `base`, a decoder from transformers, this rank's `device`, and an
    # initialised process group.

    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    peft_model = get_peft_model(base, lora)
    # Without this setting, a checkpointed block from transformers is not compiled.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    peft_model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in peft_model.get_decoder().layers:
        layer.compile()
    model = DDP(peft_model.to(device))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    # end recipe

    torch.manual_seed(1 + dist.get_rank())  # Each rank has its own data.
    for step in range(10):
        text = torch.randint(1, 3, (8, 32), device=device).cumsum(1) % 32
        loss = model(text, labels=text).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    if dist.get_rank() == 0:
        peft_model.save_pretrained("adapter", save_embedding_layers=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
