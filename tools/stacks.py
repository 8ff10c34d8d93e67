"""The rows of the front page: which check proves each recommendation. No verdict is typed here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stack:
    title: str
    recipe: str
    check: str  # The recommended check. Its code is the snippet of examples/RECIPE.py.
    others: list[str]  # The checks of the other orders. labels.py has their words.


_ROWS = [
    Stack(
        "DDP",
        "ddp",
        "compile_in_place",
        ["compile_then_wrap", "wrap_then_compile", "sequential_wrap_then_compile", "per_block"],
    ),
    Stack(
        "FSDP2",
        "fsdp2",
        "blocks_then_shard",
        ["shard_then_compile", "compile_then_shard", "shard_checkpoint_compile"],
    ),
    Stack(
        "FSDP1",
        "fsdp1",
        "blocks_then_wrap",
        ["wrap_then_compile", "compile_then_wrap", "without_use_orig_params"],
    ),
    Stack(
        "Tensor parallel",
        "tensor_parallel",
        "parallelize_then_compile",
        [
            "compile_then_parallelize",
            "parallelize_then_torch_compile",
            "parallelized_the_wrapper",
            "per_block",
        ],
    ),
    Stack(
        "DDP + TP",
        "ddp_tp",
        "replicate_tp",
        ["compile_last", "compile_first", "classic_wrap_then_compile", "classic_compile_then_wrap"],
    ),
    Stack(
        "FSDP2 + TP",
        "fsdp_tp",
        "tp_checkpoint_compile_shard",
        ["compile_then_checkpoint", "compile_last", "checkpoint_before_tp"],
    ),
    Stack(
        "In-graph sharding",
        "in_graph",
        "one_graph",
        ["per_block", "compile_then_shard", "full_tensor"],
    ),
    Stack(
        "Pipeline",
        "pipeline",
        "blocks_1f1b",
        ["stage_1f1b", "compile_then_split", "wrap_then_split", "zero_bubble_blocks"],
    ),
    Stack("Context parallel", "context_parallel", "all_to_all", ["compile_last", "c10d_eager"]),
    Stack(
        "Expert parallel",
        "expert_parallel",
        "fullgraph_blocks",
        ["default_compile", "whole_model", "experts_not_divided"],
    ),
    Stack(
        "LoRA",
        "lora",
        "ddp",
        ["whole_model", "wrap_then_lora", "blocks_replaced", "optimizer_first"],
    ),
    Stack("torchrun", "torchrun", "one_node", ["compiled_twice"]),
    Stack("Lightning", "lightning", "in_configure_model", ["whole_module", "inner_module"]),
    Stack(
        "Fabric", "fabric", "in_place", ["compile_then_setup", "sequential", "setup_then_compile"]
    ),
    Stack(
        "Accelerate",
        "accelerate",
        "compile_in_place",
        ["dynamo_plugin", "regional", "compile_then_prepare", "prepare_then_compile"],
    ),
    Stack(
        "Trainer", "hf_trainer", "torch_compile_argument", ["compile_in_place", "compiled_by_hand"]
    ),
    Stack(
        "Ray Train", "ray_train", "compile_then_prepare", ["prepare_then_compile", "compiled_twice"]
    ),
    Stack(
        "DeepSpeed",
        "deepspeed",
        "zero2",
        ["compile_first_zero2", "compile_first_zero3", "compile_engine_zero2"],
    ),
    Stack("Megatron", "megatron", "per_block", ["default_layers", "whole_model"]),
    Stack("XLA", "xla", "torch_xla_compile", ["openxla", "openxla_per_block"]),
]

# The headings of the table, each with its pages.
_GROUPS = {
    "Data parallel": "ddp fsdp2 fsdp1 in_graph",
    "Model parallel": "tensor_parallel ddp_tp fsdp_tp pipeline context_parallel expert_parallel",
    "Fine-tuning": "lora",
    "Launchers and frameworks": "torchrun lightning fabric accelerate hf_trainer ray_train "
    "deepspeed megatron xla",
}
_BY_PAGE = {stack.recipe: stack for stack in _ROWS}
GROUPS = {title: [_BY_PAGE[page] for page in pages.split()] for title, pages in _GROUPS.items()}
STACKS = [stack for group in GROUPS.values() for stack in group]
