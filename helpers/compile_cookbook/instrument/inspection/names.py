"""This module watches loads and copies that match parameters by name, which a wrapper changes.

`load_state_dict` reports the keys that it missed, but a loop in the script does not. So this
records what such loops achieved, for comparison with a run in which the names have no prefix.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...core import patches, torch_private
from ...core.observations import Names
from ...core.system.imports import when_imported
from ...core.system.paths import current_line, is_torchs
from ..model.models import Models, live
from ..recorder import OpenStep
from .digest import digest
from .loads import PREFIX, Loads, is_tensor, plain_name

_MOST_ITEMS = 16  # A longer list is data, and not the parts of a checkpoint.


def _called_by_torch() -> bool:
    return is_torchs(patches.caller().f_code.co_filename)


def state_dicts_in(value: object, depth: int = 3) -> Iterator[dict[Any, Any]]:
    """Yield the dicts of named tensors in `value`, such as those in a loaded checkpoint."""
    if isinstance(value, list | tuple) and depth:
        for item in value[:_MOST_ITEMS]:
            yield from state_dicts_in(item, depth - 1)
    if isinstance(value, dict) and depth:
        if any(isinstance(key, str) and is_tensor(item) for key, item in value.items()):
            yield value
        for item in value.values():
            yield from state_dicts_in(item, depth - 1)


def copies_of_parameters(
    step: OpenStep, models: Models
) -> Iterator[tuple[tuple[int, str], Tensor]]:
    """Yield each tensor that is named and shaped like a trained parameter, and where it is kept.

    A module keeps its parameters in a dict too, so searching all dicts finds both copies of a
    module and dicts of shadow weights.
    """
    kinds = {(n.rpartition(".")[2], p.parameter.shape) for n, p in step.updated.items()}
    for table in live(dict):
        if not is_tensor(next(iter(dict.values(table)), None)):
            continue
        for key, value in list(dict.items(table)):
            named = isinstance(key, str) and is_tensor(value) and not value.is_nested
            if not named or models.is_optimized(value) or nn.parameter.is_lazy(value):
                continue
            if torch_private.is_fake(value):  # The compiler keeps these, and they have no values.
                continue
            if (key.rpartition(".")[2], value.shape) in kinds:
                yield (id(table), key), value


class NameWatcher:
    """This class patches the functions through which a script sees the names of parameters.

    With `plain`, the script is given names without wrapper prefixes, and can load by those names.
    """

    def __init__(self, models: Models, *, plain: bool) -> None:
        self._models, self._plain = models, plain
        self._prefix = self._where = ""
        self._loads, self._started = Loads(), False
        self._copies: defaultdict[tuple[int, str], list[str | None]] = defaultdict(list)
        self._patch()

    def _patch(self) -> None:
        observer = patches.Layer.OBSERVER
        named, own_state = nn.Module.named_parameters, nn.Module.state_dict

        @patches.around(nn.Module, "named_parameters", observer)
        def named_parameters(original: Any, *args: Any, **kwargs: Any) -> Any:
            if _called_by_torch():
                return original(*args, **kwargs)
            return (item for item in self._shown(dict(original(*args, **kwargs))).items())

        @patches.around(nn.Module, "state_dict", observer)
        def watched_state_dict(original: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
            found = original(source, *args, **kwargs)
            return found if _called_by_torch() else self._offer(found, dict(named(source)))

        @patches.around(nn.Module, "load_state_dict", observer)
        def load_state_dict(load: Any, target: Any, state_dict: Any, *args: Any, **kw: Any) -> Any:
            if self._plain:
                real = {plain_name(name): name for name in own_state(target)}
                state_dict = {real.get(plain_name(k), k): value for k, value in state_dict.items()}
            outcome = load(target, state_dict, *args, **kw)
            missing = outcome.missing_keys
            self._loads.note_load(dict(named(target)), state_dict, missing, current_line())
            # Compare now, because the model may be sharded before the first step.
            if not self._started:
                self._loads.compare(dict(named(target)))
            return outcome

        patches.around(torch, "load", observer, [torch.serialization])(self._read_file)
        when_imported(
            "safetensors.torch",
            lambda module: patches.around(module, "load_file", observer)(self._read_file),
        )

    def _read_file(self, read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        found = read(*args, **kwargs)
        for state in list(state_dicts_in(found)):
            self._offer(state, {})
        return found

    def _shown(self, tensors: dict[Any, Any]) -> dict[Any, Any]:
        """Note any wrapper prefix in the keys, and remove it in place if plain names are wanted."""
        prefixes = (PREFIX.findall(key) for key in tensors if isinstance(key, str))
        if found := next(filter(None, prefixes), None):
            self._prefix, self._where = "".join(f"{part}." for part in found), current_line()
            if self._plain:
                items = [
                    (plain_name(k) if isinstance(k, str) else k, v) for k, v in tensors.items()
                ]
                tensors.clear()
                tensors.update(items)
        return tensors

    def _offer(self, state: dict[Any, Any], sources: Mapping[str, Tensor]) -> dict[Any, Any]:
        if not self._started:
            self._loads.offer(state, sources)
        return self._shown(state)

    def look(self, step: OpenStep) -> None:
        """Check the loads and the copies. Call this at the start of each step."""
        self._loads.settle()
        if not self._started:
            self._started = True
            self._loads.compare({name: one.parameter for name, one in step.parameters.items()})
        if not torch_private.in_backward():
            self._follow_copies(step)

    def _follow_copies(self, step: OpenStep) -> None:
        for place, tensor in copies_of_parameters(step, self._models):
            self._copies[place].append(digest(tensor))

    def state(self) -> Names:
        moved, still = 0, 0
        for digests in self._copies.values():
            if len(set(digests)) > 1:
                moved += 1
            elif len(digests) > 1:
                still += 1
        loads = self._loads
        return Names(
            prefix=self._prefix,
            where=self._where,
            moved=moved,
            still=still,
            loaded=frozenset(loads.loaded),
            passed_over=loads.passed_over,
            strips_prefix=loads.strips_prefix,
            missed_load=loads.missed,
        )
