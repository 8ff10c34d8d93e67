"""This module lists the placements that suit a script. The one from its recipe comes first."""

from collections.abc import Iterable

from ..core.placements import CompileSites, Insertion, Placement, Target
from ..core.stacks import Stack, page_for

# Without this setting, Dynamo cannot trace a checkpointed block that changes something outside
# itself. See "Mutating a variable from outside the scope of this HOP" in docs/troubleshooting.md.
_SIDE_EFFECTS = "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"


def backend_argument(backend: str) -> str:
    """Return the `backend=` argument as source text, or an empty string for the default."""
    return "" if backend == "inductor" else f'backend="{backend}"'


def _insertion(target: Target, lines: list[str]) -> Insertion:
    if target.has_side_effects:
        imports = [] if target.site.has_torch else ["import torch"]
        lines = [*imports, _SIDE_EFFECTS, *lines]
    return Insertion(target.site, tuple(lines))


def _lines_for_whole_model(target: Target, arguments: str) -> list[str]:
    return [f"{model}.compile({arguments})" for model in target.models]


def _lines_for_blocks(target: Target, arguments: str) -> list[str]:
    """Return lines that compile each repeated block, or the whole model if it has none."""
    # The loop variable has a long name, because the script may already use `block`.
    loops = (
        [f"for repeated_block in {blocks}:", f"    repeated_block.compile({arguments})"]
        for blocks in target.blocks
    )
    return [line for loop in loops for line in loop] or _lines_for_whole_model(target, arguments)


def _unique(insertions: Iterable[Insertion]) -> tuple[Insertion, ...]:
    return tuple(dict.fromkeys(one for one in insertions if one.lines))


def _block_insertions(sites: CompileSites, arguments: str) -> tuple[Insertion, ...]:
    return _unique(
        _insertion(target, _lines_for_blocks(target, arguments)) for target in sites.targets
    )


def candidates(stack: Stack, by_rank: list[CompileSites], backend: str) -> list[Placement]:
    """Return the placements to try, given the sites that each rank found."""
    targets, arguments = by_rank[0].targets, backend_argument(backend)
    whole = _unique(
        _insertion(target, _lines_for_whole_model(target, arguments)) for target in targets
    )
    placements = [Placement("the model, in place", whole, backend=backend)] if whole else []
    # The stages of a pipeline can differ so much that no one line finds the blocks of all of them.
    blocks, *others = (_block_insertions(sites, arguments) for sites in by_rank)
    fits_every_rank = stack is not Stack.PIPELINE or all(other == blocks for other in others)
    if any(target.blocks for target in targets) and fits_every_rank:
        page = page_for(stack)
        is_recommended = by_rank[0].shards or (page and page.compiles_blocks)
        each_block = Placement("each block, in place", blocks, backend=backend)
        placements.insert(0 if is_recommended else len(placements), each_block)
    calls = tuple(dict.fromkeys(target.ddp_call for target in targets if target.ddp_call))
    if calls and all(target.ddp_call and target.ddp_call.has_torch for target in targets):
        placements.append(Placement("DDP(torch.compile(model))", (), "inside", calls, backend))
        placements.append(Placement("torch.compile(DDP(model))", (), "outside", calls, backend))
    return placements
