"""What a reader must know about how a check was run, beyond its verdict."""

from ..plan import Plan
from ..result import RankFacts
from ..workloads.real import MODELS


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))


def notes(plan: Plan, ranks: list[RankFacts], nudged_steps: list[int], exposed: bool) -> list[str]:
    settings, found = plan.settings, []
    if isinstance(settings.model, str) and settings.model in MODELS and settings.device == "cpu":
        real = MODELS[settings.model]
        found.append(
            f"On a CPU, {settings.model} has its real width and {real.cpu_blocks} of its "
            f"{real.blocks} blocks: {sum(plan.sizes.values()) / 1e6:.0f}M parameters."
        )
    if plan.random:
        found.append(
            "The model draws random numbers, so losses and gradients were compared with the run "
            "without compile, not with one process: a fault that both runs share shows only if "
            "replicas differ. Inductor's fallback_random was turned on so that both draw alike, "
            "and the allowance comes from a calibration with dropout off."
        )
    if nudged_steps:
        found.append(
            f"At step {_listed(nudged_steps)} the allowance is wider, because moving the weights "
            f"by a few roundings changes one process's result by as much."
        )
    for stage in plan.stages[1:]:
        event = "every process ended"
        if plan.script:
            event = f"rank {stage.world_size - 1} was killed with SIGKILL"
        found.append(
            f"After step {stage.steps.start - 1} {event}, and a new group of "
            f"{stage.world_size} carried on. The reference ran without a stop."
        )
    if plan.loop.param_dtype:
        found.append("The calibration computes with bf16 parameters, as the recipe does.")
    for rank, facts in enumerate(ranks):
        if facts.compiled_share and facts.uncompiled_steps:
            found.append(f"Rank {rank} ran step {_listed(facts.uncompiled_steps)} uncompiled.")
    if settings.mode != "default" and settings.backend != "inductor":
        found.append(f"mode={settings.mode} has no effect with backend={settings.backend}.")
    if (made := ranks[0].dist_backend) and settings.dist_backend not in made:
        found.append(f"The process group is on {made}: dist_backend has no effect on this check.")
    nesting = ranks[0].nesting
    if exposed:
        found.append(
            "This machine allows no private network namespace, so the framework's rendezvous store "
            "listened on every interface while the check ran, as it does in ordinary use."
        )
    if plan.xla_devices:
        found.append(
            f"One process drives {plan.xla_devices} XLA devices, and is compared with one CPU "
            f"process on the same global batch. Without compile, each operation runs on its own, "
            f"on a single device."
        )
    if settings.optimize_ddp is not True and nesting and "DistributedDataParallel" not in nesting:
        found.append(f"optimize_ddp={settings.optimize_ddp} has no effect without the DDP wrapper.")
    return found
