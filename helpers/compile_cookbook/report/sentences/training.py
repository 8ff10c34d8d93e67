"""The sentence and the fix of each warning about a script's data and updates."""

from collections.abc import Sequence

from .verdict import count, some


def same_noise(ranks: list[int], where: str) -> tuple[str, str]:
    return (
        f"Data-parallel ranks {ranks[0]} and {ranks[1]} drew the same random noise for their "
        f"samples in every step (at {where}), because their generators have the same seed.",
        "Once the model is built, give each rank its own seed: torch.manual_seed(seed + rank).",
    )


def same_each_epoch(where: str, generator: str | None) -> tuple[str, str]:
    if generator:
        return (
            f"The workers of the DataLoader at {where} drew the same random numbers from "
            f"{generator} in the second epoch as in the first.",
            "Seed that generator in worker_init_fn from get_worker_info().seed, which changes with "
            "each epoch.",
        )
    return (
        f"The DataLoader at {where} shuffles, but began its second epoch in the same order as its "
        f"first.",
        "Call sampler.set_epoch(epoch) before each epoch, and do not seed its generator again.",
    )


def same_in_workers(where: str, workers: int, generator: str | None) -> tuple[str, str]:
    if generator:
        return (
            f"The {workers} workers of the DataLoader at {where} drew the same random numbers from "
            f"{generator}.",
            "Seed that generator in worker_init_fn from get_worker_info().seed, which differs for "
            "each worker.",
        )
    return (
        f"The {workers} workers of the DataLoader at {where} gave the same batches, so the script "
        f"trains on each batch {workers} times in a row.",
        "In the IterableDataset, use get_worker_info() to give each worker its own samples.",
    )


def rates_differ(
    what: str, step: int, ranks: Sequence[int], values: Sequence[float]
) -> tuple[str, str]:
    return (
        f"At step {step}, {what} is {values[0]:.6g} on rank {ranks[0]} and {values[1]:.6g} on "
        f"rank {ranks[1]}, although the two ranks train one model.",
        "Step the scheduler on every rank, and all-reduce any metric that you pass to it.",
    )


def rate_is_zero(first: int, last: int, peak: float) -> tuple[str, str]:
    return (
        f"The schedule takes the learning rate from {peak:.3g} to 0 by step {first}, but the "
        f"script was still training at step {last}.",
        "Step the scheduler once for each optimizer step, and give it the run's whole length. "
        "Accelerate steps it once for each rank, unless step_scheduler_with_optimizer is False.",
    )


def untied(names: Sequence[str], where: str) -> tuple[str, str]:
    return (
        f"{names[0]} and {names[1]} were tied as one shared weight (at {where}), but they are "
        f"trained as two.",
        "Tie them again after to_empty() or load_state_dict(assign=True), and before you shard "
        "the model. Under FSDP2, keep both modules in one fully_shard group.",
    )


def never_cleared(names: Sequence[str], where: str) -> tuple[str, str]:
    return (
        f"The gradients of {count(len(names), 'parameter')}, such as {some(names[:2])}, are never "
        f"cleared, so each step (at {where}) applies the sum of all gradients so far.",
        "Call optimizer.zero_grad() after each optimizer step.",
    )


def rounded_away(share: float, dtype: str, steps: int) -> tuple[str, str]:
    return (
        f"{share:.0%} of the weights that got gradients did not change in {steps} steps, because "
        f"the optimizer updates them in {dtype}, which rounds such small updates away.",
        "Keep the weights in float32, and compute in 16 bits with autocast or with FSDP's "
        "MixedPrecisionPolicy.",
    )
