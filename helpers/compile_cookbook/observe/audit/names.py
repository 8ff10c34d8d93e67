"""Loads and copies that go by a parameter's name, which a wrapper's prefix changes.

`load_state_dict` says itself what it missed. A loop of the script's own does not, so this records
what such loops achieved, for comparison with a run in which the names have no prefix.
"""

import functools
import importlib.util
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...core import torch_private
from ...core.paths import is_library, is_torchs, portable
from ...core.sightings import Names
from ..models import Models, live
from ..recorder import OpenStep
from .digest import digest
from .loads import PREFIX, Loads, is_tensor, plain_name


def _caller() -> str:
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe())]
    own = [place for place in places if not is_library(place[0])]
    return portable("{}:{}".format(*own[0])) if own else "an unknown place"


def _called_by_torch() -> bool:
    return is_torchs(sys._getframe(2).f_code.co_filename)


def _state_dicts(value: object, depth: int = 3) -> Iterator[dict[Any, Any]]:
    if isinstance(value, dict) and depth:
        if any(isinstance(key, str) and is_tensor(item) for key, item in value.items()):
            yield value
        for item in value.values():
            yield from _state_dicts(item, depth - 1)


class NameWatcher:
    """With `plain`, the script is given names without their prefixes, and may load by them."""

    def __init__(self, models: Models, *, plain: bool) -> None:
        self._models, self._plain = models, plain
        self._prefix = self._where = ""
        self._loads, self._started = Loads(), False
        self._copies: defaultdict[tuple[int, str], list[str | None]] = defaultdict(list)
        self._patch()

    def _patch(self) -> None:
        module: Any = nn.Module
        named, own_state, load = module.named_parameters, module.state_dict, module.load_state_dict

        @functools.wraps(named)
        def named_parameters(*args: Any, **kwargs: Any) -> Any:
            if _called_by_torch():
                return named(*args, **kwargs)
            return (item for item in self._shown(dict(named(*args, **kwargs))).items())

        @functools.wraps(own_state)
        def watched_state_dict(source: Any, *args: Any, **kwargs: Any) -> Any:
            found = own_state(source, *args, **kwargs)
            return found if _called_by_torch() else self._offer(found, dict(named(source)))

        @functools.wraps(load)
        def load_state_dict(target: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            if self._plain:
                real = {plain_name(name): name for name in own_state(target)}
                state_dict = {real.get(plain_name(k), k): value for k, value in state_dict.items()}
            outcome = load(target, state_dict, *args, **kwargs)
            self._loads.note_load(dict(named(target)), state_dict, outcome.missing_keys, _caller())
            if not self._started:  # Before it is sharded.
                self._loads.compare(dict(named(target)))
            return outcome

        module.named_parameters, module.state_dict = named_parameters, watched_state_dict
        module.load_state_dict = load_state_dict
        torch.load = torch.serialization.load = self._watched(torch.load)
        if importlib.util.find_spec("safetensors"):
            safetensors: Any = importlib.import_module("safetensors.torch")
            safetensors.load_file = self._watched(safetensors.load_file)

    def _watched(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            for state in list(_state_dicts(found := read(*args, **kwargs))):
                self._offer(state, {})
            return found

        return watched

    def _shown(self, tensors: dict[Any, Any]) -> dict[Any, Any]:
        """`tensors` as the script is to see them."""
        prefixes = (PREFIX.findall(key) for key in tensors if isinstance(key, str))
        if found := next(filter(None, prefixes), None):
            self._prefix, self._where = "".join(f"{part}." for part in found), _caller()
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
        """At the start of a step."""
        self._loads.settle()
        if not self._started:
            self._started = True
            self._loads.compare({name: one.parameter for name, one in step.parameters.items()})
        if not torch_private.in_backward():
            self._follow_copies(step)

    def _follow_copies(self, step: OpenStep) -> None:
        """A module's parameters are in a dict too, so this finds modules and shadow dicts."""
        kinds = {(n.rpartition(".")[2], p.parameter.shape) for n, p in step.updated.items()}
        for table in live(dict):
            if not is_tensor(next(iter(dict.values(table)), None)):
                continue
            for key, value in list(dict.items(table)):
                named = isinstance(key, str) and is_tensor(value) and not value.is_nested
                if not named or self._models.is_optimized(value) or nn.parameter.is_lazy(value):
                    continue
                if (key.rpartition(".")[2], value.shape) in kinds:
                    self._copies[id(table), key].append(digest(value))

    def state(self) -> Names:
        moved, still = 0, 0
        for seen in (seen for seen in self._copies.values() if len(seen) > 1):
            moved, still = moved + (len(set(seen)) > 1), still + (len(set(seen)) == 1)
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
