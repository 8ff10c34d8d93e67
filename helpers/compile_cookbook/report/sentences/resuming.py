"""The sentences of the question whether a script resumes correctly."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...judge.resuming import Resumed
from .division import joined

_PARTS = {
    "weights": "the weights",
    "optimizer": "the optimizer's state",
    "average": "the averaged weights (EMA)",
    "schedule": "the learning rate",
    "scaler": "the gradient scaler",
}
_FIXES = {
    "weights": "load the model's state dict with strict=True",
    "optimizer": "save the optimizer's state and load it again, which under "
    "torch.distributed.checkpoint needs get_state_dict and set_state_dict, because a new "
    "optimizer has no state to load into",
    "average": "save and load the averaged weights too",
    "schedule": "save the scheduler's state_dict() after it has stepped, and build the scheduler "
    "before you load the optimizer",
    "scaler": "save and load scaler.state_dict()",
}


def covered(found: Resumed) -> str:
    restored = joined([_PARTS[part] for part in found.restored] or ["the weights"])
    ending = ""
    if "schedule" not in found.restored:
        ending = " The script saved only after its last step, so the schedule was not compared."
    elif found.same_loss:
        ending = " Its next loss was the same too."
    return (
        f"Started again from its checkpoint after step {found.step}, the script had {restored} of "
        f"the run that did not stop.{ending}"
    )


def _tensors(part: str, names: Sequence[str], total: int) -> str:
    example = f", such as {names[0]}" if names[0] else ""
    return f"{_PARTS[part]} ({len(names)} of {total} tensors{example})"


def _lost(part: str, facts: Mapping[str, Any]) -> str:
    if "names" in facts:
        return _tensors(part, **facts)
    if "rates" in facts:
        return "the schedule (the learning rate is {:.7g} instead of {:.7g})".format(
            *facts["rates"]
        )
    if "scheduler" in facts:
        return f"the schedule (the {facts['scheduler']} scheduler starts again from its beginning)"
    return _PARTS[part]


def not_restored(lost: Mapping[str, Mapping[str, Any]], step: int, where: str) -> tuple[str, str]:
    parts = [part for part in _PARTS if part in lost]
    at = f" (loaded at {where})" if where else ""
    fix = ". Also ".join(_FIXES[part] for part in parts)
    return (
        f"Started again from its checkpoint after step {step}{at}, the script did not restore "
        f"{joined([_lost(part, lost[part]) for part in parts])}.",
        f"{fix[0].upper()}{fix[1:]}.",
    )


def fails(files: str, happened: str) -> tuple[str, str]:
    return (
        f"Started again after saving {files}, the script read a checkpoint, and then {happened}.",
        "Load the same keys that you save, into the model inside any wrapper.",
    )
