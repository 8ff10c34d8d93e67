"""Each stack's recipe in a sentence, as the fix for a script that compiles nothing."""

from ..core.orders import Stack

_BLOCKS = "Compile each block in place, with `for block in {blocks}: block.compile()`,"
_RECIPES = {
    Stack.DDP: ("ddp", "Call model.compile(), and then DDP(model)."),
    Stack.FSDP2: ("fsdp2", f"{_BLOCKS} and then call fully_shard on each block and on the model."),
    Stack.FSDP1: ("fsdp1", f"{_BLOCKS} and then wrap with use_orig_params=True."),
    Stack.TP: ("tensor_parallel", "Call parallelize_module, and then model.compile()."),
    Stack.FSDP2_TP: (
        "fsdp_tp",
        f"{_BLOCKS} after parallelize_module and activation checkpointing, and before fully_shard.",
    ),
    Stack.PIPELINE: ("pipeline", "Split the model first, and then call compile() on each block."),
    Stack.LIGHTNING: ("lightning", "Call compile() on the network in configure_model."),
    Stack.FABRIC: ("fabric", "Call model.compile(), and then fabric.setup."),
    Stack.ACCELERATE: ("accelerate", "Call model.compile(), and then accelerator.prepare."),
    Stack.TRAINER: ("hf_trainer", "Set torch_compile=True in TrainingArguments."),
    Stack.DEEPSPEED: ("deepspeed", "Call engine.compile() after deepspeed.initialize."),
}


def recipe_for(stack: Stack, blocks: str) -> str:
    """`blocks` is an expression for the model's repeated blocks, if it has any."""
    if stack not in _RECIPES:
        return ""
    page, words = _RECIPES[stack]
    return (
        f"The recipe for {stack} (page {page}): {words.format(blocks=blocks or 'blocks')} "
        f"`compile-cookbook advise` finds the lines for this script."
    )
