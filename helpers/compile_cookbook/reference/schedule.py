"""Following a run's learning-rate schedule, which the workload's optimizer knows nothing about."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..core.formats.results import Comparison, Note, Remark
from ..core.recording import Hyperparameter, OptimizerGroup, Step
from ..instrument.hyperparameters import numbers_in, plain_numbers
from ..judge.compare import Steps
from ..judge.tolerances import FULL_PRECISION

Values = Mapping[Hyperparameter, float]
_RATE: Hyperparameter = ("lr", None)
# A scheduler leaves each of these keys in a group whose listed hyperparameters it controls.
_SCHEDULER_KEYS: dict[str, list[Hyperparameter]] = {
    "initial_lr": [_RATE],
    "max_momentum": [("momentum", None), ("betas", 0)],
}
_NOT_RESUMED = "follows a schedule that did not carry on from where it was before the restart"
_OTHER_START = "starts from other hyperparameters than the workload's optimizer has"


def distinct_readings(steps: Steps) -> list[int]:
    """Return the indices of the readings that differ. Only a compiled step gives more than one."""
    recorded = [step.hyperparameters.readings for ranks in steps for step in ranks]
    whole_run = list(zip(*filter(None, recorded), strict=True))
    return [index for index, one in enumerate(whole_run) if one not in whole_run[:index]] or [0]


def _recorded_values(ranks: Sequence[Step], reading: int, position: int, names: set[str]) -> Values:
    """Return the values for one group of the workload's optimizer, from the first rank that has it.

    All ranks are held to these values, so a rank that used another rate has a wrong update.
    """
    readings = (step.hyperparameters.readings for step in ranks)
    groups: list[OptimizerGroup] = [group for one in readings if one for group in one[reading]]
    named = [group for group in groups if group.names & names]
    # DeepSpeed's ZeRO gives the optimizer flat shards, which have no names.
    unnamed = [group for group in groups if not group.names]
    found = named or [group for group in unnamed if group.position == position] or unnamed
    return found[0].values if found else {}


def _controlled(history: Sequence[Values]) -> set[Hyperparameter]:
    """Return the hyperparameters that a scheduler controls."""
    marks = [mark for mark in _SCHEDULER_KEYS if any((mark, None) in one for one in history)]
    return {key for mark in marks for key in _SCHEDULER_KEYS[mark]}


def _varying(history: Sequence[Values]) -> set[Hyperparameter]:
    return {key for key in history[0] if len({values.get(key) for values in history}) > 1}


def _set(group: dict[str, Any], key: Hyperparameter, value: float) -> None:
    name, index = key
    old = group[name] if index is None else group[name][index]
    new = torch.full_like(old, value) if isinstance(old, Tensor) else value
    group[name] = new if index is None else (*group[name][:index], new, *group[name][index + 1 :])


@dataclass
class _Group:
    """One parameter group of the workload's optimizer, and the values that a run used for it."""

    names: list[str]
    history: list[Values]  # One entry for each step.
    followed: set[Hyperparameter]
    given: Values = field(default_factory=dict)  # What the optimizer held before its last step.
    changed: set[Hyperparameter] = field(default_factory=set)  # Following these made a difference.


class Schedule:
    """Gives one instance of the workload's optimizer the scheduled values that a run used."""

    def __init__(
        self, optimizer: Any, parameters: Mapping[str, Tensor], steps: Steps, reading: int
    ) -> None:
        self._optimizer, self._steps = optimizer, steps
        name_of = {id(parameter): name for name, parameter in parameters.items()}
        self._groups: list[_Group] = []
        for position, group in enumerate(self._param_groups()):
            names = [name_of[id(one)] for one in group["params"] if id(one) in name_of]
            history = [_recorded_values(ranks, reading, position, set(names)) for ranks in steps]
            followed = _controlled(history) | _varying(history)
            # A group whose rate is always 0 trains nothing, so following it would test no update.
            if not any(values.get(_RATE) for values in history):
                followed.discard(_RATE)
            self._groups.append(_Group(names, history, followed))

    def _param_groups(self) -> list[dict[str, Any]]:
        return getattr(self._optimizer, "param_groups", [])

    def apply(self, number: int) -> None:
        """Call this before the optimizer takes step `number`."""
        for one, group in zip(self._groups, self._param_groups(), strict=False):
            held, used = plain_numbers(numbers_in(group)), one.history[number - 1]
            # What the optimizer changes by itself, such as a step count, is part of what is tested.
            one.followed -= {key for key, value in one.given.items() if held.get(key) != value}
            for key in one.followed & held.keys() & used.keys():
                if 0 <= used[key] < math.inf:  # A negative rate would excuse a reversed update.
                    _set(group, key, used[key])
                    if not math.isclose(used[key], held[key], rel_tol=1e-6):
                        one.changed.add(key)
            one.given = plain_numbers(numbers_in(group))

    def notes(self) -> list[Remark]:
        """Say what was followed, if that made any difference."""
        if not (changed := [one for one in self._groups if one.changed]):
            return []
        names = sorted({name for one in changed for name, _ in one.changed})
        first, last = (changed[0].history[index].get(_RATE) for index in (0, -1))
        return [Remark(Note.SCHEDULE_FOLLOWED, names=names, first=first, last=last)]

    def faults(self, restart_after: int | None) -> Iterator[Comparison]:
        """After the last step, yield the faults that following the run's values has hidden."""
        for one in (one for one in self._groups if one.names):
            # Only the second step shows that the optimizer changes a value by itself.
            if one.changed - one.followed - _controlled(one.history):
                yield _failure(1, one.names[0], _OTHER_START)
        if restart_after is not None and restart_after < len(self._steps):
            yield from self._not_resumed(restart_after)

    def _not_resumed(self, restart_after: int) -> Iterator[Comparison]:
        recorded = [ranks[0].hyperparameters for ranks in self._steps]
        counts = [one.scheduler_steps for one in recorded]
        # A scheduler that is built after the optimizer was loaded overwrites the restored rate.
        differs = [one.differs_from_scheduler for one in recorded]
        was_overwritten = differs[restart_after] and not any(differs[:restart_after])
        for one in (one for one in self._groups if one.names):
            for key in one.changed:
                values = [found.get(key) for found in one.history]
                own_counts = counts if key in _controlled(one.history) else [None] * len(counts)
                if was_overwritten or lost_its_place(values, own_counts, restart_after):
                    yield _failure(restart_after + 1, one.names[0], _NOT_RESUMED)
                    break


def _failure(step: int, name: str, problem: str) -> Comparison:
    return Comparison(step, 0, "update", name, 0.0, FULL_PRECISION.floor, problem=problem)


def _has_one_ratio(values: Sequence[Any]) -> bool:
    ratios = [new / old for old, new in pairwise(values) if old and new]
    return len(ratios) == len(values) - 1 and all(math.isclose(r, ratios[0]) for r in ratios)


def lost_its_place(values: Sequence[object], counts: Sequence[int | None], restart: int) -> bool:
    """Return whether the values after step `restart` fail to carry on from those before it.

    `counts` has the scheduler's `last_epoch` in each step. It tells a lost place from a schedule
    that rises and falls again. Values that were set by hand have no count.
    """
    before, after = values[:restart], values[restart:]
    known = [count for count in counts if count is not None]
    if len(known) < len(counts):
        if len(set(before)) == 1:  # A constant that changes only at the restart was not restored.
            return len(set(after)) == 1 and after[0] != before[0]
        scheduler_is_gone = counts[restart - 1] is not None and counts[restart] is None
        return scheduler_is_gone or all(a == b for a, b in zip(before, after, strict=False))
    advances = [new - old for old, new in pairwise(known)]
    fell_behind = advances.pop(restart - 1) < min(advances, default=0)
    # ExponentialLR needs no count, so it carries on correctly from the optimizer's restored rate.
    if known[restart] < known[restart - 1]:
        return len(set(values)) > 1 and not _has_one_ratio(values)
    points = list(zip(known, values, strict=True))
    return fell_behind and len(set(values)) > 1 and bool({*points[:restart]} & {*points[restart:]})
