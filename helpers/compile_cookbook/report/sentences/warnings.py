"""The sentence, the fix and the troubleshooting entry of each warning."""

from collections.abc import Callable

from ...core.formats.results import TROUBLESHOOTING, CheckWarning, Remark, WarningKind
from . import division, resuming, training
from .verdict import count, some

_IN_PLACE = "compile in place with model.compile(), which adds no prefix"


def _little_compiled(share: float, rank: int) -> tuple[str, str]:
    return (
        f"Only {share:.1%} of the model's parameters went through compiled code on rank {rank}.",
        "Compile the whole model or each of its blocks, and see whether a graph break leaves a "
        "function eager.",
    )


def _not_finite(
    first: tuple[int, int, float] | None, without_compile: bool | None
) -> tuple[str, str]:
    what = "is {2} at step {0} on rank {1}".format(*first) if first else "is nan or inf"
    when = {True: ", without compile too", False: ", only with compile", None: ""}
    return (
        f"The loss {what}{when[without_compile]}.",
        "Find the term that is not finite, such as a mean over a batch whose labels are all "
        "ignore_index, and leave it out or divide by at least 1.",
    )


def _same_batches(ranks: list[int]) -> tuple[str, str]:
    return (
        "Data-parallel ranks {} and {} got the same batch in every step.".format(*ranks),
        "Give the DataLoader sampler=DistributedSampler(dataset), or seed the data by rank.",
    )


def _never_updated(names: list[str], steps: int, stale: int) -> tuple[str, str]:
    message = (
        f"{count(len(names), 'trainable parameter')} got gradients, and no optimizer updated "
        f"{'them' if names[1:] else 'it'} in {steps} steps: {some(names)}."
    )
    if stale:
        return (
            f"{message} The optimizer holds {count(stale, 'tensor')} that the model does not use.",
            "Build the optimizer from the model's final parameters: after wrapping and, under "
            "FSDP2, before any forward pass or after model.reshard().",
        )
    return (
        message,
        "Give them to an optimizer that steps, or freeze them with requires_grad_(False).",
    )


def _in_load(prefix: str, where: str, name: str, **facts: int) -> tuple[str, str]:
    return (
        f"A load missed {count(facts['count'], 'parameter')}, such as {name}, because only one "
        f"side's names have the prefix {prefix} (at {where}).",
        f"Strip the prefix from the keys, load into the plain model with strict=True, and "
        f"{_IN_PLACE}.",
    )


def _in_copy(prefix: str, where: str, **facts: int) -> tuple[str, str]:
    return (
        f"A copy of the model, such as an EMA, never receives updates for "
        f"{count(facts['count'], 'parameter')}, because only one side's names have the prefix "
        f"{prefix} (at {where}). Without the prefix, the copy is updated as the model trains.",
        f"Update the copy from the plain model, or pair the two with zip(parameters()), or "
        f"{_IN_PLACE}.",
    )


def _checkpoint(what: str) -> tuple[str, str]:
    fix = "Save what get_model_state_dict returns (from torch.distributed.checkpoint.state_dict)"
    if "_orig_mod" in what:
        fix += f", or {_IN_PLACE}"
    elif "lora_" in what:
        fix = (
            "The saved adapter has no usable value for it. Call get_peft_model on the uncompiled "
            f"model before any wrapper, and {_IN_PLACE}"
        )
    elif "not the trained weight" in what:
        fix = "Save the modules that were trained, after the last step, and keep tied weights equal"
    return f"The checkpoint {what}.", f"{fix}."


def _nothing_sharded(what: str) -> tuple[str, str]:
    return (
        f"{what}, although the job is meant to divide it.",
        "Apply the plan to the uncompiled model, and see whether its names match the model's. "
        "parallelize_module skips a name that it does not find.",
    )


def _not_tested(names: list[str], share: float) -> tuple[str, str]:
    return (
        f"{share:.0%} of the trained weights got gradients that were zero or too small to test, "
        f"so a fault in them would not have been found: {some(names)}.",
        "Check from a checkpoint that has trained for a while. If the gradients stay this small, "
        "those weights hardly train.",
    )


_KINDS: dict[object, tuple[Callable[..., tuple[str, str]], str]] = {
    WarningKind.LITTLE_COMPILED: (_little_compiled, "only-a-small-part-of-the-model-is-compiled"),
    WarningKind.LOSS_NOT_FINITE: (_not_finite, "the-loss-is-nan-and-training-goes-on"),
    WarningKind.SAME_BATCHES: (_same_batches, "every-rank-reads-the-same-batches"),
    WarningKind.NEVER_UPDATED: (_never_updated, "some-parameters-never-train"),
    WarningKind.PREFIX_IN_LOAD: (_in_load, "_orig_mod-in-the-keys-of-a-checkpoint"),
    WarningKind.PREFIX_IN_COPY: (_in_copy, "an-ema-never-moves"),
    WarningKind.GRADIENTS_NOT_TESTED: (_not_tested, "gradients-are-too-small-to-test"),
    WarningKind.NOTHING_SHARDED: (_nothing_sharded, "nothing-is-sharded"),
    WarningKind.CHECKPOINT_DOES_NOT_LOAD: (_checkpoint, "_orig_mod-in-the-keys-of-a-checkpoint"),
    WarningKind.DIFFERS_FROM_ONE_PROCESS: (division.warning, "the-job-does-not-match-one-process"),
    WarningKind.NOT_RESTORED: (resuming.not_restored, "training-goes-another-way-after-a-resume"),
    WarningKind.RESUME_FAILS: (resuming.fails, "training-goes-another-way-after-a-resume"),
    WarningKind.SAME_NOISE: (training.same_noise, "every-rank-draws-the-same-noise"),
    WarningKind.SAME_IN_WORKERS: (training.same_in_workers, "a-loaders-workers-repeat-each-other"),
    WarningKind.SAME_EACH_EPOCH: (training.same_each_epoch, "every-epoch-has-the-same-order"),
    WarningKind.RATES_DIFFER: (training.rates_differ, "the-ranks-have-different-learning-rates"),
    WarningKind.UNTIED_WEIGHTS: (training.untied, "tied-weights-are-trained-apart"),
    WarningKind.NEVER_CLEARED: (training.never_cleared, "gradients-are-never-cleared"),
    WarningKind.UPDATES_ROUNDED_AWAY: (training.rounded_away, "most-weights-never-move-in-bf16"),
    WarningKind.RATE_IS_ZERO: (training.rate_is_zero, "the-learning-rate-reaches-0-too-soon"),
}


def warning(remark: Remark) -> CheckWarning:
    """Build a warning, with its fix and its troubleshooting link, from its kind and facts."""
    describe, entry = _KINDS[remark.kind]
    message, fix = describe(**remark.facts)
    return CheckWarning(WarningKind(remark.kind), message, fix, f"{TROUBLESHOOTING}#{entry}")
