"""Comparing a run that resumed from a checkpoint with the run that saved it and did not stop."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ..core.training import SampledTensor, Snapshot, StatePart

_EQUAL = 1e-5
_NEAR_A_WEIGHT = 0.5


class _Pool:
    """Tensors are matched by their values, since an average or a flat shard may have no name."""

    def __init__(self, tensors: Iterable[SampledTensor]) -> None:
        by_shape = defaultdict(list)
        for one in tensors:
            by_shape[one.shape].append(np.frombuffer(one.numbers))
        self._by_shape = {shape: np.stack(rows) for shape, rows in by_shape.items()}

    def distance(self, tensor: SampledTensor) -> float:
        """Return the distance to the nearest tensor, which may have been saved in 16 bits."""
        if (rows := self._by_shape.get(tensor.shape)) is None:
            return math.inf
        exact = torch.tensor(np.frombuffer(tensor.numbers))
        forms = [exact, exact.half().double(), exact.bfloat16().double()]
        gap = min(np.linalg.norm(rows - form.numpy(), axis=1).min() for form in forms)
        return float(gap) / max(float(exact.norm()), 1e-30)


def _of(snapshot: Snapshot, part: StatePart) -> list[SampledTensor]:
    return [one for one in snapshot.tensors if one.part == part]


def _to_restore(saved: Snapshot, part: StatePart) -> list[SampledTensor]:
    tensors = [one for one in _of(saved, part) if any(one.numbers)]
    if part != "average":
        return tensors
    weights = _Pool(_of(saved, "weights"))
    moving = (one for one in tensors if one.is_moving)
    return [one for one in moving if _EQUAL < weights.distance(one) < _NEAR_A_WEIGHT]


def _missing(
    saved: Sequence[Snapshot], resumed: Snapshot, part: StatePart
) -> tuple[list[str], int]:
    """Name the tensors that the resumed run lacks, and count those that it should have.

    `saved` is the state at the save and before the next update. Having either one is enough.
    """
    pool = _Pool(one for one in _of(resumed, part) if one.is_moving is not False)
    wanted = [_to_restore(snapshot, part) for snapshot in saved]
    lacks = [[one.name for one in some if pool.distance(one) > _EQUAL] for some in wanted]
    return min(reversed(lacks), key=len), len(wanted[-1])


@dataclass
class Resumed:
    step: int  # The checkpoint was saved after this step.
    loaded: bool  # The resumed run has at least some of the trained weights.
    # For each part that was not restored, this has the facts that its sentence needs.
    lost: dict[str, dict[str, object]] = field(default_factory=dict)
    restored: list[str] = field(default_factory=list)
    same_loss: bool | None = None


def _differ(one: Sequence[float], other: Sequence[float]) -> bool:
    pairs = zip(one, other, strict=False)
    return not all(math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-15) for a, b in pairs)


def _schedule(
    start: Snapshot, later: Snapshot, resumed: Snapshot, *, exact: bool
) -> dict[str, object]:
    """Unless `exact`, a schedule counts as lost only if it has gone back to its start."""
    first, want, have = (one.rates or () for one in (start, later, resumed))
    if _differ(have, want) and (exact or not _differ(have, first)):
        index = next(n for n in range(len(have)) if _differ(have[n : n + 1], want[n : n + 1]))
        return {"rates": (have[index], want[index])}
    for name, position in resumed.positions.items():
        wanted, initial = later.positions.get(name, position), start.positions.get(name, ())
        if _differ(position, wanted) and not _differ(position, initial):
            return {"scheduler": name}
    return {}


def compare_rank(unbroken: Sequence[Snapshot], resumed: Snapshot, *, exact: bool) -> Resumed | None:
    """Return None if this rank has no snapshot of a save."""
    start, *later = unbroken
    by_step: dict[int, list[Snapshot]] = defaultdict(list)
    for snapshot in later:
        by_step[snapshot.after_step].append(snapshot)
    if not by_step:
        return None
    # The script may have loaded any of its checkpoints. Its weights say which.
    step = min(
        reversed(by_step), key=lambda one: len(_missing(by_step[one], resumed, "weights")[0])
    )
    saved = by_step[step]
    initial, own = _Pool(_of(start, "weights")), _Pool(_of(resumed, "weights"))
    trained = (one for one in _of(saved[-1], "weights") if initial.distance(one) > _EQUAL)
    found = Resumed(step, loaded=any(own.distance(one) <= _EQUAL for one in trained))
    part: StatePart
    for part in ("weights", "optimizer", "average"):
        names, total = _missing(saved, resumed, part)
        if names:
            found.lost[part] = {"names": names, "total": total}
        elif total:
            found.restored.append(part)
    if saved[-1].rates is not None:
        if facts := _schedule(start, saved[-1], resumed, exact=exact):
            found.lost["schedule"] = facts
        else:
            found.restored.append("schedule")
        losses = saved[-1].loss, resumed.loss
        if losses[0] is not None and losses[1] is not None:
            found.same_loss = math.isclose(losses[0], losses[1], rel_tol=1e-5)
    if saved[-1].scalers and all(one.scalers != resumed.scalers for one in saved):
        found.lost["scaler"] = {}
    elif saved[-1].scalers:
        found.restored.append("scaler")
    return found
