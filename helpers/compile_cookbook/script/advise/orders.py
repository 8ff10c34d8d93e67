"""The orders that suit a script's stack, with its own recipe first."""

from collections.abc import Iterable

from ...core.orders import Insertion, Order, Stack, Survey, Target

_SIDE_EFFECTS = "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"


def backend_argument(backend: str) -> str:
    return "" if backend == "inductor" else f'backend="{backend}"'


def _insertion(target: Target, lines: list[str]) -> Insertion:
    if target.has_side_effects:
        lines = [*["import torch"] * (not target.site.has_torch), _SIDE_EFFECTS, *lines]
    return Insertion(target.site, tuple(lines))


def _whole(target: Target, arguments: str) -> list[str]:
    return [f"{model}.compile({arguments})" for model in target.models]


def _blocks(target: Target, arguments: str) -> list[str]:
    """A model with no repeated block, beside one that has some, is compiled whole."""
    # `block` could be a variable of the script's own.
    loops = (
        [f"for repeated_block in {blocks}:", f"    repeated_block.compile({arguments})"]
        for blocks in target.blocks
    )
    return [line for loop in loops for line in loop] or _whole(target, arguments)


def _unique(insertions: Iterable[Insertion]) -> tuple[Insertion, ...]:
    return tuple(dict.fromkeys(one for one in insertions if one.lines))


def candidates(stack: Stack, survey: Survey, backend: str) -> list[Order]:
    """Pipeline stages differ in their blocks, so each is only compiled whole."""
    targets, arguments = survey.targets, backend_argument(backend)
    whole = _unique(_insertion(target, _whole(target, arguments)) for target in targets)
    orders = [Order("the model, in place", whole, backend=backend)] * bool(whole)
    if any(target.blocks for target in targets) and stack is not Stack.PIPELINE:
        blocks = _unique(_insertion(target, _blocks(target, arguments)) for target in targets)
        place = 0 if survey.shards else len(orders)
        orders.insert(place, Order("each block, in place", blocks, backend=backend))
    calls = tuple(dict.fromkeys(target.ddp_call for target in targets if target.ddp_call))
    if calls and all(target.ddp_call and target.ddp_call.has_torch for target in targets):
        orders.append(Order("DDP(torch.compile(model))", (), "inside", calls, backend))
        orders.append(Order("torch.compile(DDP(model))", (), "outside", calls, backend))
    return orders
