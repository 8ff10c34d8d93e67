"""The rows of the front page: which check proves each recommendation. No verdict is typed here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stack:
    title: str
    recipe: str
    order: str  # As a line of code.
    check: str  # The recommended check that runs that order.
    others: dict[str, str]  # Check to label.


_BLOCKS = "block.compile(); fully_shard(block)"

STACKS = [
    Stack(
        "DDP",
        "ddp",
        "DDP(torch.compile(model))",
        "compile_then_wrap",
        {
            "wrap_then_compile": "wrap, compile",
            "sequential_wrap_then_compile": "the same for nn.Sequential",
            "per_block": "per block",
            "compiled_twice": "twice",
        },
    ),
    Stack(
        "FSDP2",
        "fsdp2",
        _BLOCKS,
        "blocks_then_shard",
        {"shard_then_compile": "shard, compile", "compile_then_shard": "compile all, shard"},
    ),
    Stack(
        "FSDP1",
        "fsdp1",
        "block.compile(); FSDP(model, use_orig_params=True)",
        "blocks_then_wrap",
        {
            "wrap_then_compile": "wrap, compile",
            "compile_then_wrap": "compile all, wrap",
            "without_use_orig_params": "default use_orig_params",
        },
    ),
    Stack(
        "Tensor parallel",
        "tensor_parallel",
        "torch.compile(parallelize_module(model, mesh, plan))",
        "parallelize_then_compile",
        {"compile_then_parallelize": "compile first", "per_block": "per block"},
    ),
    Stack(
        "DDP + TP",
        "ddp_tp",
        "parallelize_module(...); block.compile(); fully_shard(block, mesh=dp_by_1)",
        "replicate_tp",
        {
            "compile_last": "compile last",
            "compile_first": "compile first",
            "classic_wrap_then_compile": "classic DDP, compile",
            "classic_compile_then_wrap": "compile, classic DDP",
        },
    ),
    Stack(
        "FSDP2 + TP",
        "fsdp_tp",
        f"parallelize_module(...); {_BLOCKS}",
        "tp_checkpoint_compile_shard",
        {"compile_last": "compile last", "compile_first": "compile first"},
    ),
    Stack(
        "torchrun", "torchrun", "DDP(torch.compile(model))", "one_node", {"compiled_twice": "twice"}
    ),
    Stack(
        "Lightning",
        "lightning",
        "def configure_model(self): self.net.compile()",
        "in_configure_model",
        {
            "whole_module": "LightningModule",
            "inner_module": "inner module",
            "compiled_twice": "twice",
        },
    ),
    Stack(
        "Fabric",
        "fabric",
        "fabric.setup(torch.compile(model))",
        "compile_then_setup",
        {
            "sequential": "the same for nn.Sequential",
            "in_place": "in place",
            "setup_then_compile": "setup, compile",
            "compiled_twice": "twice",
        },
    ),
    Stack(
        "Accelerate",
        "accelerate",
        "Accelerator(dynamo_plugin=plugin).prepare(model)",
        "dynamo_plugin",
        {
            "compile_then_prepare": "compile, prepare",
            "prepare_then_compile": "prepare, compile",
            "regional": "regional",
            "compiled_twice": "twice",
        },
    ),
    Stack(
        "Trainer",
        "hf_trainer",
        "TrainingArguments(torch_compile=True)",
        "torch_compile_argument",
        {"compiled_by_hand": "a compiled model", "compiled_twice": "in place as well"},
    ),
    Stack(
        "Ray Train",
        "ray_train",
        "prepare_model(torch.compile(model))",
        "compile_then_prepare",
        {"prepare_then_compile": "prepare, compile", "compiled_twice": "twice"},
    ),
    Stack(
        "DeepSpeed",
        "deepspeed",
        "engine.compile()",
        "zero2",
        {
            "compile_first_zero2": "compile first, ZeRO 2",
            "compile_first_zero3": "compile first, ZeRO 3",
            "compile_engine_zero2": "torch.compile(engine)",
            "compiled_twice": "twice",
        },
    ),
    Stack(
        "Megatron",
        "megatron",
        "ColumnParallelLinear(disable_grad_reduce=True); block.compile()",
        "per_block",
        {
            "default_layers": "default layers",
            "whole_model": "whole model",
            "compiled_twice": "twice",
        },
    ),
    Stack(
        "XLA",
        "xla",
        "torch_xla.compile(step, full_graph=True)",
        "torch_xla_compile",
        {
            "openxla": "openxla backend",
            "openxla_per_block": "openxla per block",
            "compiled_twice": "both",
        },
    ),
]
