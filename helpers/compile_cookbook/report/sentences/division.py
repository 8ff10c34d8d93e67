"""The sentences of the question whether a script matches one process."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from ...judge.division import Finding, Signature
from .verdict import count, some, what_happened

LABELS = {
    "joined": "in one process",
    "dealt again": "with the samples dealt again",
    "reversed": "with the samples in reverse order",
}
_RUNS = {
    "joined": "one process on the same samples",
    "dealt again": "the same ranks with the samples dealt again",
}
_NOT_RUN = {
    "joined": "The job was not compared with one process",
    "dealt again": "The samples were not dealt again among the same ranks",
}
_COMPARE = "Use `compile-cookbook compare` to compare two launch lines of your own."


class NotDone(Enum):
    """Why the question, or one of its two runs, could not be answered."""

    OTHER_FAULT = auto()
    NOT_WATCHED = auto()
    NO_LOADER = auto()
    UNEVEN_LOADER = auto()
    FAILED_WHEN_HELD = auto()
    NOT_CALIBRATED = auto()
    CHANCE = auto()
    UNEXPLAINED = auto()
    ONE_RANK = auto()
    SEVERAL_RANKS = auto()
    UNKNOWN_SHARDS = auto()
    TOO_LARGE = auto()
    OWN_BATCH_SIZE = auto()
    ONE_BATCH = auto()
    ONE_SAMPLE = auto()
    FAILED = auto()
    OTHER_START = auto()
    NO_SIGNAL = auto()


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0995 else f"{100 * share:.2g}%"


def _failed(failure: Any) -> str:
    return (
        f"{failure.who} {what_happened(failure)}{f' at {failure.where}' if failure.where else ''}"
    )


_SKIPPED: dict[NotDone, Callable[..., str]] = {
    NotDone.OTHER_FAULT: lambda: (
        "This is asked only of a job that agrees with eager and keeps its replicas equal."
    ),
    NotDone.NOT_WATCHED: lambda: "The check did not watch the script's loaders in this run.",
    NotDone.NO_LOADER: lambda: (
        f"The script's steps take no batches from a DataLoader, so the check cannot divide its "
        f"samples in another way. {_COMPARE}"
    ),
    NotDone.UNEVEN_LOADER: lambda: (
        f"The check needs two steps in which every rank takes the same number of batches from a "
        f"DataLoader that joins single samples, and it saw none. {_COMPARE}"
    ),
    NotDone.FAILED_WHEN_HELD: lambda failure: (
        f"When the check held the random numbers equal, {_failed(failure)}."
    ),
    NotDone.NOT_CALIBRATED: lambda: (
        "The gradients differ, but the run that measures how much of that is rounding failed."
    ),
    NotDone.CHANCE: lambda: (
        "The gradients change even if the same batches only swap places, so the check cannot "
        "compare them. The loop may draw random numbers from a generator of its own."
    ),
    NotDone.UNEXPLAINED: lambda size: (
        f"The gradients differ by {percent(size)}, and the check cannot tell whether that is a "
        f"fault. The loss may have a small term over a whole batch, or may assume its batch size."
    ),
}
_LEFT_OUT: dict[NotDone, Callable[..., str]] = {
    NotDone.ONE_RANK: lambda: "the job has only one rank",
    NotDone.SEVERAL_RANKS: lambda: "the check could not make the job start only one rank",
    NotDone.UNKNOWN_SHARDS: lambda name: f"nothing says how the ranks divide {name}",
    NotDone.TOO_LARGE: lambda: "the whole model may not fit into one process",
    NotDone.OWN_BATCH_SIZE: lambda: "the loss is divided by a constant that the batches decide",
    NotDone.ONE_BATCH: lambda: "each step has only one batch",
    NotDone.ONE_SAMPLE: lambda: "a batch has only one sample",
    NotDone.FAILED: lambda failure: f"in that run {_failed(failure)}",
    NotDone.OTHER_START: lambda name: f"{name} was not the same in that run",
    NotDone.NO_SIGNAL: lambda: "no step of that run gave a gradient to compare",
}


def skipped(reason: NotDone, **facts: object) -> str:
    return _SKIPPED[reason](**facts)


def not_done(reason: NotDone, **facts: object) -> str:
    return _LEFT_OUT[reason](**facts)


def joined(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if words[1:] else words[0]


def covered(
    agreed: Mapping[Any, tuple[int, float]], left_out: Mapping[Any, str], held: Sequence[str]
) -> str:
    sentences = []
    if agreed:
        steps = count(min(steps for steps, _ in agreed.values()), "step")
        runs = ", and of ".join(_RUNS[order] for order in agreed)
        size = max(size for _, size in agreed.values())
        sentences.append(f"The gradients of {steps} are within {size:.0e} of those of {runs}.")
    sentences += (f"{_NOT_RUN[order]}, because {why}." for order, why in left_out.items())
    if "joined" in left_out and agreed:
        sentences.append("A constant factor, such as a sum in place of a mean, would be missed.")
    if held and agreed:
        sentences.append(f"For this, the check held {joined(held)} equal.")
    return " ".join(sentences)


def _factor(finding: Finding, at: str, ranks: int) -> tuple[str, str]:
    factor = finding.factor or 0.0
    what = f"The gradients of {some(finding.names, 3)} are" if finding.names else "The gradient is"
    message = f"{what} {factor:.3g} times as large as in one process."
    if abs(factor / ranks - 1) < 0.05:
        return (
            f"{message} That is the world size, as when the ranks' gradients are summed{at} "
            f"where one process takes their mean.",
            "Divide by the world size once, either the loss or the gradients after the all-reduce.",
        )
    if abs(factor * ranks - 1) < 0.05:
        return (
            f"{message} Either the loss is a sum over the samples{at} whose gradients are then "
            f"averaged over the ranks, or it is divided by the world size twice.",
            "Take the mean over the samples. DDP and FSDP already divide by the world size.",
        )
    return message, "Look for a loss or a gradient that is scaled by the batch size or world size."


def _cause(finding: Finding, ranks: int) -> tuple[str, str]:
    at = f" (at {finding.where})" if finding.where else ""
    match finding.signature:
        case Signature.FACTOR:
            return _factor(finding, at, ranks)
        case Signature.MEAN_OF_MEANS:
            least, most = finding.counts
            return (
                f"Each rank or micro-batch takes the mean of its own terms, such as tokens{at}. "
                f"One divides by {least:g} and another by {most:g}, so the terms count unequally.",
                "Sum the terms, and divide by their number in the whole step: add the counts up "
                "over the micro-batches, all-reduce them, and divide them by the world size.",
            )
        case Signature.GATHER:
            return (
                f"The loss uses tensors that are gathered from the other ranks{at}, and the gather "
                f"does not send their gradients back.",
                "Gather with torch.distributed.nn.functional.all_gather, which sends them.",
            )
        case Signature.CLIPPED_BY_SHARD:
            size = (
                f" That leaves the whole norm {finding.factor:.2g} times the limit."
                if finding.factor
                else ""
            )
            return (
                f"Each rank clips its shard of the gradient by that shard's own norm{at}.{size}",
                "Clip by the norm of the whole gradient. Under FSDP1, call model.clip_grad_norm_. "
                "Otherwise pass the DTensors themselves, or all-reduce the squared norm.",
            )
        case Signature.CLIPPING:
            return (
                f"They agree when clipping{at} is turned off, so what is clipped is only a part of "
                f"the step's gradient.",
                "Clip once in each step, after the last backward pass and after any all-reduce.",
            )
        case Signature.PLACE:
            return (
                "The loss stays the same when the batches swap places, but the gradient does not, "
                "so some ranks or micro-batches count less than others.",
                "Call zero_grad() once for each optimizer step, and not for each micro-batch, and "
                "all-reduce the gradients of every micro-batch.",
            )
    return (
        "A sample's loss depends on which other samples are in its batch, as it does with in-batch "
        "negatives, with statistics over a batch, or with padding that is not masked.",
        "Mask the padding, or compute such terms over all ranks. If you mean them to be local, "
        "pass --ignore differs_from_one_process.",
    )


def warning(finding: Finding, sizes: Mapping[str, float], ranks: int) -> tuple[str, str]:
    cause, fix = _cause(finding, ranks)
    if not sizes or finding.signature is Signature.FACTOR:
        return cause, fix
    gaps = ", and by ".join(
        f"{percent(size)} from those of {_RUNS[o]}" for o, size in sizes.items()
    )
    return f"The gradients differ by {gaps}. {cause}", fix
