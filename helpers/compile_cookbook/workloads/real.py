"""Six well-known models, built from their configurations with random weights and no dropout.

On a GPU they have their full depth. On a CPU they keep their width and lose most of their blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .transformer import next_token_loss
from .workload import Workload

_CPU_BLOCKS = 2


class Logits(nn.Module):
    """A transformers model as a function of one input, a dictionary of tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.model(**inputs).logits


def _bert(blocks: int) -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    no_dropout: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return Logits(BertForMaskedLM(BertConfig(num_hidden_layers=blocks, **no_dropout)))


def _t5(blocks: int, **sizes: Any) -> nn.Module:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(num_layers=blocks, dropout_rate=0.0, use_cache=False, **sizes)
    return Logits(T5ForConditionalGeneration(config))


def _gpt2_large(blocks: int) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(n_embd=1280, n_head=20, n_layer=blocks, use_cache=False, **no_dropout)
    return Logits(GPT2LMHeadModel(config))


def _vit(blocks: int) -> nn.Module:
    import timm

    return timm.create_model("vit_small_patch16_224", depth=blocks)


def _resnet50(blocks: int) -> nn.Module:
    import timm

    stages = (3, 4, 6, 3) if blocks == 16 else (1, 1, 1, 1)
    # By default each block's last scale starts at zero, and so do the gradients before it.
    return timm.create_model("resnet50", layers=stages, zero_init_last=False)


def _text(index: int, size: int, *, length: int, inputs: tuple[str, ...]) -> tuple[Any, Tensor]:
    tokens = torch.randint(1, 30_000, (size, length + 1))
    return {name: tokens[:, :-1].clone() for name in inputs}, tokens[:, 1:].clone()


def _images(index: int, size: int) -> tuple[Tensor, Tensor]:
    return torch.randn(size, 3, 224, 224), torch.randint(1000, (size,))


def _adamw(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4, foreach=True)


@dataclass(frozen=True)
class RealModel:
    build: Callable[[int], nn.Module]
    blocks: int  # The number of blocks at full size. T5 has as many again in its decoder.
    module: str  # The Python module that defines the model.
    inputs: tuple[str, ...] = ()  # The names of a language model's inputs.
    cpu_blocks: int = _CPU_BLOCKS

    def workload(self, name: str, device: str) -> Workload:
        full = device == "cuda"
        batch: Callable[[int, int], tuple[Any, Any]] = _images
        if self.inputs:
            batch = partial(_text, length=512 if full else 32, inputs=self.inputs)
        return Workload(
            partial(self.build, self.blocks if full else self.cpu_blocks),
            batch,
            next_token_loss if self.inputs else F.cross_entropy,
            _adamw,
            batch_size=4 if full else 2,
            name=name,
        )


_IDS = ("input_ids",)
_BOTH_IDS = ("input_ids", "decoder_input_ids")
_T5 = "transformers.models.t5.modeling_t5"
MODELS = {
    "bert": RealModel(_bert, 12, "transformers.models.bert.modeling_bert", _IDS),
    "t5": RealModel(_t5, 6, _T5, _BOTH_IDS),
    "t5_large": RealModel(partial(_t5, d_model=1024, d_ff=4096, num_heads=16), 24, _T5, _BOTH_IDS),
    "gpt2_large": RealModel(_gpt2_large, 36, "transformers.models.gpt2.modeling_gpt2", _IDS),
    "vit": RealModel(_vit, 12, "timm"),
    "resnet50": RealModel(_resnet50, 16, "timm", cpu_blocks=4),
}
