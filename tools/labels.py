"""Each check that a table shows, in words. Text between backticks is code."""

from compile_cookbook.commands import recipes
from stacks import STACKS

_TWICE = "A second `torch.compile` around it"

LABELS = {
    "ddp": {
        "compile_in_place": "`model.compile()`, then `DDP(model)`",
        "wrap_then_compile": "`torch.compile(DDP(model))`",
        "compile_then_wrap": "`DDP(torch.compile(model))`",
        "per_block": "Compiling each block",
        "compiled_twice": _TWICE,
        "bypassed_wrapper": "Calling the module inside DDP",
        "sequential_wrap_then_compile": "`torch.compile(DDP(model))` on a bare `nn.Sequential`",
        "sequential_compile_then_wrap": "`DDP(torch.compile(model))` on a bare `nn.Sequential`",
        "sequential_in_place": "`model.compile()` on a bare `nn.Sequential`",
        "fullgraph_outside": "`fullgraph=True` around DDP",
        "fullgraph_inside": "`fullgraph=True` inside DDP",
        "checkpoint_keys": "Saving with `get_model_state_dict`",
    },
    "fsdp2": {
        "blocks_then_shard": "Compiling each block, then sharding",
        "shard_then_compile": "`torch.compile(model)` after sharding",
        "compile_then_shard": "`torch.compile(model)` before sharding",
        "fullgraph_per_block": "`fullgraph=True` on each block",
        "fullgraph_whole_model": "`fullgraph=True` on the whole model",
        "checkpoint_compile_shard": "Activation checkpointing, compile, then sharding",
        "shard_checkpoint_compile": "Sharding inside the activation checkpoint",
        "llama_checkpoint_by_default": "A checkpointed Llama, with Dynamo's defaults",
        "llama_gradient_checkpointing_by_default": "`gradient_checkpointing_enable()`, with "
        "Dynamo's defaults",
        "llama_checkpoint_compile_shard": "A checkpointed Llama, with side effects allowed",
        "llama_gradient_checkpointing": "`gradient_checkpointing_enable()`, with side effects "
        "allowed",
        "llama_compile_checkpoint_shard": "A Llama that is compiled before it is checkpointed",
        "mixed_precision": "A bf16 `MixedPrecisionPolicy`",
        "hsdp": "HSDP on a 2×2 mesh",
        "uneven_shards_and_clipping": "Uneven shards, with gradient clipping",
        "meta_device": "Initialising on the meta device",
        "tied_weights": "Tied weights in one group",
        "tied_weights_sharded_apart": "Tied weights in two groups",
        "sequential_in_place": "`block.compile()` on a bare `nn.Sequential`",
        "sequential_replaced": "`torch.compile(block)` on a bare `nn.Sequential`",
    },
    "fsdp1": {
        "blocks_then_wrap": "Compiling each block, then wrapping",
        "wrap_then_compile": "`torch.compile(FSDP(model))`",
        "compile_then_wrap": "`FSDP(torch.compile(model))`",
        "without_use_orig_params": "Leaving out `use_orig_params=True`",
        "without_use_orig_params_fullgraph": "`fullgraph=True` without `use_orig_params=True`",
    },
    "tensor_parallel": {
        "parallelize_then_compile": "`parallelize_module`, then `model.compile()`",
        "compile_then_parallelize": "`model.compile()` first",
        "parallelize_then_torch_compile": "`torch.compile(model)` last",
        "per_block": "Compiling each block",
        "sequence_parallel": "Sequence parallel",
        "loss_parallel": "Loss parallel",
        "collectives": "A backend that counts collectives",
        "collectives_sequence_parallel": "A backend that counts collectives, sequence parallel",
        "parallelized_the_wrapper": "`torch.compile(model)` first",
        "one_optimizer_group": "DTensors and plain tensors in one optimizer group",
        "unused_dtensor_output": "A DTensor output that the loss ignores",
        "unused_output_detached": "That output, detached",
    },
    "ddp_tp": {
        "replicate_tp": "Compiling each block, then replicating with `fully_shard`",
        "compile_last": "`torch.compile(model)` last",
        "compile_first": "`model.compile()` first",
        "classic_without_compile": "`DDP(model, device_mesh=...)` with no compile",
        "classic_compile_then_wrap": "`DDP(torch.compile(model), device_mesh=...)`",
        "classic_per_block": "`DDP` around compiled blocks",
        "classic_wrap_then_compile": "`torch.compile(DDP(model, device_mesh=...))`",
        "classic_wrap_then_compile_static": "`torch.compile` around `DDP`, with `dynamic=False`",
        "classic_restored_too_early": "`DDP`, with its shards put back before the backward pass",
        "classic_with_hook": "`DDP`, with the page's hook and activation checkpointing",
        "classic_over_fsdp": "`DDP` around a model that is partly under FSDP2",
        "sharded_and_replicated": "One block sharded and the rest replicated",
    },
    "fsdp_tp": {
        "tp_checkpoint_compile_shard": "Parallelize, checkpoint, compile, shard",
        "compile_then_checkpoint": "Compiling each block before it is checkpointed",
        "compile_last": "`model.compile()` last, with the embedding in the plan",
        "compile_first": "`model.compile()` first, with the embedding in the plan",
        "compile_last_blocks_only_plan": "`model.compile()` last, with only blocks in the plan",
        "shard_before_tp": "Sharding before `parallelize_module`",
        "checkpoint_before_tp": "Checkpointing before `parallelize_module`",
    },
    "cuda_graphs": {
        "reduce_overhead": "CUDA graphs under DDP, with accumulation",
        "accumulation_into_graph_memory": "Accumulating into a graph's own memory",
        "no_accumulation": "The ordinary loop, with no accumulation",
        "kept_output": "Keeping a detached output",
        "cloned_output": "Keeping a cloned output",
        "reset_before_destroy": "Tensor parallel, with a reset before the group is destroyed",
    },
    "torchrun": {"compiled_twice": _TWICE},
    "lightning": {
        "whole_module": "`torch.compile` on the LightningModule",
        "inner_module": "`self.net = torch.compile(self.net)`",
        "compiled_twice": _TWICE,
    },
    "fabric": {
        "compile_then_setup": "`fabric.setup(torch.compile(model))`",
        "sequential": "`fabric.setup(torch.compile(model))` on a bare `nn.Sequential`",
        "setup_then_compile": "`torch.compile(fabric.setup(model))`",
    },
    "accelerate": {
        "dynamo_plugin": "A `TorchDynamoPlugin`",
        "compile_then_prepare": "`prepare(torch.compile(model))`",
        "prepare_then_compile": "`torch.compile(prepare(model))`",
        "regional": "A plugin with `use_regional_compilation`",
    },
    "hf_trainer": {
        "compiled_by_hand": "`Trainer(torch.compile(model))`",
        "compile_in_place": "`model.compile()` in place of the argument",
    },
    "ray_train": {
        "prepare_then_compile": "`torch.compile(prepare_model(model))`",
        "compiled_twice": _TWICE,
    },
    "deepspeed": {
        "compile_first_zero2": "`torch.compile(model)` before `initialize`, under ZeRO 2",
        "compile_first_zero3": "`torch.compile(model)` before `initialize`, under ZeRO 3",
        "compile_engine_zero2": "`torch.compile(engine)`",
    },
    "megatron": {
        "default_layers": "Leaving out `disable_grad_reduce=True`",
        "whole_model": "`torch.compile(model)`",
    },
    "xla": {
        "openxla": '`torch.compile(model, backend="openxla")`',
        "openxla_per_block": "The `openxla` backend on each block",
    },
}


def label(recipe: str, check: str) -> str:
    return LABELS.get(recipe, {}).get(check) or check.replace("_", " ").capitalize()


def title(recipe: str) -> str:
    """The page's name: its row's on the front page, or how its heading starts."""
    rows = (stack.title for stack in STACKS if stack.recipe == recipe)
    return next(rows, None) or recipes.find(recipe).title.partition(":")[0]
