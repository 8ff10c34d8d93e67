"""The one table of training stacks, for the site's front page, `check`, `advise` and `list`."""

from dataclasses import dataclass, field
from enum import StrEnum

from .frameworks import Framework, from_pip


class Stack(StrEnum):
    """The stacks that `check` can recognise in a script. Advice files store these values."""

    DDP = "DDP"
    FSDP2 = "FSDP2"
    FSDP1 = "FSDP1"
    TP = "tensor parallelism"
    FSDP2_TP = "FSDP2 with tensor parallelism"
    PIPELINE = "a pipeline"
    LIGHTNING = "Lightning"
    FABRIC = "Fabric"
    ACCELERATE = "Accelerate"
    TRAINER = "Trainer"
    DEEPSPEED = "DeepSpeed"
    NONE = "no wrapper"


@dataclass(frozen=True)
class Page:
    """The page of the site for one stack.

    It has no verdict, because the site takes verdicts from the run of the page's notebook.
    """

    title: str
    recipe: str  # The name of its notebook. Its script is examples/train_NAME.py.
    check: str  # The check that proves the recommended order.
    others: list[str]  # The checks of the other orders that the front page shows.
    stack: Stack | None = None
    rule: str = ""  # The recommended order as a sentence. {blocks} is the model's list of blocks.
    framework: Framework = field(default_factory=Framework)
    # A stack with no page of its own has a section of another's, and its order in a few words.
    section: str = ""
    order: str = ""
    switch: str = ""  # A sentence about the framework's own way to turn compile on, if it has one.

    @property
    def compiles_blocks(self) -> bool:
        """Whether the recommended order compiles each block, and not the whole model."""
        return "{blocks}" in self.rule


_EACH_BLOCK = "Compile each block in place, with `for block in {blocks}: block.compile()`,"
_LIGHTNING = from_pip("lightning", "lightning", "lightning")
_LLAMA = "transformers.models.llama.modeling_llama"
_DIFFUSERS = ("diffusers.models.transformers", "diffusers.models.unets", "diffusers.training_utils")

GROUPS = {
    "Data parallel": [
        Page(
            "DDP",
            "ddp",
            "compile_in_place",
            ["compile_then_wrap", "wrap_then_compile", "sequential_wrap_then_compile", "per_block"],
            Stack.DDP,
            "Call model.compile(), and then DDP(model).",
        ),
        Page(
            "FSDP2",
            "fsdp2",
            "blocks_then_shard",
            ["shard_then_compile", "compile_then_shard", "shard_checkpoint_compile"],
            Stack.FSDP2,
            f"{_EACH_BLOCK} and then call fully_shard on each block and on the model.",
        ),
        Page(
            "HSDP",
            "fsdp2",
            "hsdp",
            [],
            section="HSDP",
            order="compile each block, then shard it over a two-dimensional mesh",
        ),
        Page(
            "FSDP1",
            "fsdp1",
            "blocks_then_wrap",
            ["wrap_then_compile", "compile_then_wrap", "without_use_orig_params"],
            Stack.FSDP1,
            f"{_EACH_BLOCK} and then wrap with use_orig_params=True.",
        ),
        Page(
            "In-graph sharding",
            "in_graph",
            "one_graph",
            ["per_block", "compile_then_shard", "full_tensor"],
        ),
    ],
    "Model parallel": [
        Page(
            "Tensor parallel",
            "tensor_parallel",
            "parallelize_then_compile",
            [
                "compile_then_parallelize",
                "parallelize_then_torch_compile",
                "parallelized_the_wrapper",
                "per_block",
            ],
            Stack.TP,
            "Call parallelize_module, and then model.compile().",
        ),
        Page(
            "DDP + TP",
            "ddp_tp",
            "replicate_tp",
            [
                "compile_last",
                "compile_first",
                "classic_wrap_then_compile",
                "classic_compile_then_wrap",
            ],
        ),
        Page(
            "FSDP2 + TP",
            "fsdp_tp",
            "tp_checkpoint_compile_shard",
            ["compile_then_checkpoint", "compile_last", "checkpoint_before_tp"],
            Stack.FSDP2_TP,
            f"{_EACH_BLOCK} after parallelize_module and activation checkpointing, and before "
            f"fully_shard.",
        ),
        Page(
            "Pipeline",
            "pipeline",
            "blocks_1f1b",
            ["stage_1f1b", "compile_then_split", "wrap_then_split", "zero_bubble_blocks"],
            Stack.PIPELINE,
            f"{_EACH_BLOCK} after you have split the model into stages.",
        ),
        Page("Context parallel", "context_parallel", "all_to_all", ["compile_last", "c10d_eager"]),
        Page(
            "Expert parallel",
            "expert_parallel",
            "fullgraph_blocks",
            ["default_compile", "whole_model", "experts_not_divided"],
        ),
    ],
    "Around the model": [
        Page(
            "Graph breaks",
            "graph_breaks",
            "one_graph",
            ["item", "printing", "branch", "async_collective", "opaque_kernel"],
            framework=Framework(("tlparse",), "Run: pip install tlparse"),
        ),
        Page("Optimizers", "optimizers", "fused", ["compiled_step", "muon_ddp", "hooks_under_ddp"]),
        Page(
            "Activation checkpointing",
            "activation_checkpointing",
            "full",
            ["selective", "budget", "compile_then_checkpoint", "break_inside"],
        ),
        Page(
            "Variable lengths",
            "variable_length",
            "marked",
            ["buckets", "packed", "packed_with_a_mask"],
            framework=Framework(("transformers",), "Run: pip install transformers", (_LLAMA,)),
        ),
        Page(
            "Loss normalization",
            "loss_normalization",
            "token_weighted",
            ["mean_of_means", "contrastive", "gather_without_gradient"],
        ),
        Page(
            "Diffusion",
            "diffusion",
            "dit_blocks",
            ["unet_regional", "unet_whole"],
            framework=Framework(("diffusers",), "Run: pip install diffusers", _DIFFUSERS),
        ),
    ],
    "Fine-tuning": [
        Page(
            "LoRA",
            "lora",
            "ddp",
            ["whole_model", "wrap_then_lora", "blocks_replaced", "optimizer_first"],
            framework=Framework(("peft",), "Run: pip install peft", ("peft",)),
        ),
        Page(
            "TRL",
            "trl",
            "sft",
            ["sft_lora", "dpo", "dpo_lora", "default_checkpointing"],
            framework=from_pip(
                "trl peft", "trl peft", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", _LLAMA
            ),
        ),
    ],
    "Launchers and frameworks": [
        Page("torchrun", "torchrun", "one_node", ["compiled_twice"]),
        Page(
            "Lightning",
            "lightning",
            "in_configure_model",
            ["whole_module", "inner_module", "fsdp_strategy"],
            Stack.LIGHTNING,
            "Call compile() on the network in configure_model.",
            _LIGHTNING,
        ),
        Page(
            "Fabric",
            "fabric",
            "in_place",
            ["compile_then_setup", "sequential", "setup_then_compile"],
            Stack.FABRIC,
            "Call model.compile(), and then fabric.setup.",
            _LIGHTNING,
        ),
        Page(
            "Accelerate",
            "accelerate",
            "compile_in_place",
            ["dynamo_plugin", "regional", "compile_then_prepare", "prepare_then_compile", "fsdp2"],
            Stack.ACCELERATE,
            "Call model.compile(), and then accelerator.prepare.",
            from_pip("'accelerate>=1.14'", "accelerate", "accelerate"),
            switch="Accelerate has a switch of its own, which compiles the whole model: "
            "accelerate launch --dynamo_backend inductor.",
        ),
        Page(
            "Trainer",
            "hf_trainer",
            "torch_compile_argument",
            ["compile_in_place", "compiled_by_hand", "fsdp2"],
            Stack.TRAINER,
            "Set torch_compile=True in TrainingArguments.",
            from_pip(
                "transformers 'accelerate>=1.14'", "transformers accelerate", "transformers.trainer"
            ),
            switch="Trainer has a switch of its own: torch_compile=True in TrainingArguments.",
        ),
        Page(
            "Ray Train",
            "ray_train",
            "compile_then_prepare",
            ["prepare_then_compile", "compiled_twice", "parallel_strategy_fsdp"],
            framework=from_pip("'ray[train]'", "ray", "ray.train.torch"),
        ),
        Page(
            "DeepSpeed",
            "deepspeed",
            "zero2",
            ["compile_first_zero2", "compile_first_zero3", "compile_engine_zero2"],
            Stack.DEEPSPEED,
            "Call engine.compile() after deepspeed.initialize.",
            from_pip("deepspeed ninja", "deepspeed ninja", "deepspeed"),
            switch="DeepSpeed has a switch of its own: engine.compile().",
        ),
        Page(
            "Megatron",
            "megatron",
            "per_block",
            ["default_layers", "whole_model"],
            framework=from_pip("megatron-core", "megatron-core", "megatron.core"),
        ),
        Page(
            "XLA",
            "xla",
            "torch_xla_compile",
            ["openxla", "openxla_per_block"],
            framework=Framework(
                ("torch-xla",),
                "It needs an older torch, so in a clone run: scripts/xla run",
                xla=True,
            ),
        ),
    ],
}
STACKS = [page for group in GROUPS.values() for page in group]


def page_for(stack: Stack) -> Page | None:
    return next((page for page in STACKS if page.stack is stack), None)


def framework_of(recipe: str) -> Framework:
    return next((page.framework for page in STACKS if page.recipe == recipe), Framework())
