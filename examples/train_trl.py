"""Supervised fine-tuning of a small Llama with random weights, with TRL's SFTTrainer.

    pip install trl
    torchrun --standalone --nproc-per-node=2 train_trl.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(32)} | {"<end>": 32}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    rows = torch.randint(1, 3, (80, 15)).cumsum(1) % 32
    data = Dataset.from_dict({"text": ["".join(f"{n} " for n in row) for row in rows.tolist()]})
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    config = LlamaConfig.from_dict({"vocab_size": 33, "num_hidden_layers": 1, **sizes})
    model = LlamaForCausalLM(config)
    options: dict[str, Any] = {
        "max_steps": 10,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "use_cpu": not use_gpus,
        "bf16": use_gpus,
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }

    # begin recipe
    # Needs: `model`, which is not compiled, its `tokenizer`, a data set `data`,
    # and `options`, a dict of your other training arguments.

    # Without this setting, a checkpointed layer from transformers is not compiled.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    arguments = SFTConfig("output", torch_compile=True, **options)
    trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    # end recipe

    if trainer.is_world_process_zero():
        for entry in (entry for entry in trainer.state.log_history if "loss" in entry):
            print(f"step {entry['step'] - 1}: loss {entry['loss']:.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
