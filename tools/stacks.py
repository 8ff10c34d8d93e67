"""The rows of the front page: which check proves each recommendation. No verdict is typed here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stack:
    title: str
    recipe: str
    check: str  # The recommended check. Its code is the snippet of examples/RECIPE.py.
    others: list[str]  # The checks of the other orders. labels.py has their words.


STACKS = [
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
