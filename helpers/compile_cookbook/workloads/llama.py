"""transformers' Llama, from a configuration, with grouped-query attention and random weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .transformer import counting_batch, next_token_loss
from .workload import Workload

MODULE = "transformers.models.llama.modeling_llama"
# Tensor parallelism must divide this number, so it is the same on CPUs and on GPUs.
_KEY_VALUE_HEADS = 8
_ON_A_CPU = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
}
_ON_GPUS = {
    "vocab_size": 16_384,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
}
_LAYERS = {
    "attention": ["model.layers.*.self_attn"],
    "colwise": ["model.layers.*.self_attn.[qkv]_proj", "model.layers.*.mlp.[gu]*_proj"],
    "rowwise": ["model.layers.*.self_attn.o_proj", "model.layers.*.mlp.down_proj"],
    "mlp": ["model.layers.*.mlp"],
    "blocks": ["model.layers"],
}


def _model(sizes: dict[str, Any]) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(num_key_value_heads=_KEY_VALUE_HEADS, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def _loss(outputs: Any, targets: Tensor) -> Tensor:
    return next_token_loss(outputs.logits, targets)


def llama(
    device: str = "cpu", *, sequence_length: int | None = None, depth: int | None = None
) -> Workload:
    """Return a Llama workload. By default it has 0.8M parameters on a CPU, and 1.04B on GPUs."""
    full = device == "cuda"
    sizes, length = _ON_GPUS if full else _ON_A_CPU, sequence_length or (256 if full else 32)
    sizes = sizes | {"num_hidden_layers": depth or sizes["num_hidden_layers"]}
    return Workload(
        partial(_model, sizes),
        partial(counting_batch, length=length),
        _loss,
        partial(torch.optim.AdamW, lr=1e-4 if full else 3e-3, foreach=True),
        batch_size=2 if full else 8,
        name="llama",
        heads=_KEY_VALUE_HEADS,
        blocks=sizes["num_hidden_layers"],
        sequence_length=length,
        layers=_LAYERS,
    )
