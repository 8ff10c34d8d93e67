"""Loads and copies that go by a parameter's name, which a wrapper's prefix changes.

`load_state_dict` says itself what it missed. A loop of the script's own does not, so this records
what such loops achieved, for comparison with a run in which the names have no prefix.
"""

import functools
import re
import sys
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...core import torch_private
from ...core.paths import is_library, is_torchs, portable
from ...core.sightings import Miss, Names
from ..models import Models, live
from ..recorder import OpenStep
from .digest import digest

_PREFIX = re.compile(rf"(?<![^.])({'|'.join(sorted({*torch_private.WRAPPED_UNDER.values()}))})\.")

Source = Callable[[], object]


def _plain(name: str) -> str:
    return _PREFIX.sub("", name)


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), Tensor)  # isinstance would wake a lazy object.


def _caller() -> str:
    places = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe())]
    own = [place for place in places if not is_library(place[0])]
    return portable("{}:{}".format(*own[0])) if own else "an unknown place"


def _called_by_torch() -> bool:
    return is_torchs(sys._getframe(2).f_code.co_filename)


def _state_dicts(value: object, depth: int = 3) -> Iterator[dict[Any, Any]]:
    if isinstance(value, dict) and depth:
        if any(isinstance(key, str) and _is_tensor(item) for key, item in value.items()):
            yield value
        for item in value.values():
            yield from _state_dicts(item, depth - 1)


class NameWatcher:
    """With `plain`, the script is given names without their prefixes, and may load by them."""

    def __init__(self, models: Models, *, plain: bool) -> None:
        self._models, self._plain = models, plain
        self._prefix = self._where = ""
        # By plain name: a digest, and the parameter that it was read from, if it was.
        self._offered: defaultdict[str, list[tuple[str, Source]]] = defaultdict(list)
        self._loaded: set[str] = set()
        self._started = self._passed_over = False
        self._copies: defaultdict[tuple[int, str], list[str | None]] = defaultdict(list)
        self._pending: list[tuple[Miss, dict[Tensor, str | None]]] = []
        self._missed: Miss | None = None
        self._patch()

    def _patch(self) -> None:
        module: Any = nn.Module
        named, own_state, load = module.named_parameters, module.state_dict, module.load_state_dict
        torch_load = torch.load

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
                real = {_plain(name): name for name in own_state(target)}
                state_dict = {real.get(_plain(k), k): value for k, value in state_dict.items()}
            outcome = load(target, state_dict, *args, **kwargs)
            self._note_load(dict(named(target)), outcome.missing_keys, outcome.unexpected_keys)
            return outcome

        def watched_torch_load(*args: Any, **kwargs: Any) -> Any:
            for state in list(_state_dicts(found := torch_load(*args, **kwargs))):
                self._offer(state, {})
            return found

        module.named_parameters, module.state_dict = named_parameters, watched_state_dict
        module.load_state_dict = load_state_dict
        torch.load = functools.wraps(torch_load, updated=())(watched_torch_load)

    def _shown(self, tensors: dict[Any, Any]) -> dict[Any, Any]:
        """`tensors` as the script is to see them."""
        prefixes = (_PREFIX.findall(key) for key in tensors if isinstance(key, str))
        if found := next(filter(None, prefixes), None):
            self._prefix, self._where = "".join(f"{part}." for part in found), _caller()
            if self._plain:
                items = [(_plain(k) if isinstance(k, str) else k, v) for k, v in tensors.items()]
                tensors.clear()
                tensors.update(items)
        return tensors

    def _offer(self, state: dict[Any, Any], sources: Mapping[str, Tensor]) -> dict[Any, Any]:
        for name, value in state.items() if not self._started else ():
            if isinstance(name, str) and _is_tensor(value) and (found := digest(value)):
                source = weakref.ref(sources[name]) if name in sources else lambda: None
                self._offered[_plain(name)].append((found, source))
        return self._shown(state)

    def _note_load(self, own: Mapping[str, Tensor], missing: list[str], extra: list[str]) -> None:
        loaded = {id(parameter) for name, parameter in own.items() if name not in missing}
        self._pending = [p for p in self._pending if not loaded >= set(map(id, p[1]))]
        given = {_plain(name): name for name in extra}
        if missed := [name for name in missing if name in own and _plain(name) in given]:
            names = missed[0], given[_plain(missed[0])]
            one, other = (Counter(_PREFIX.findall(name)) for name in names)
            prefix = "".join(f"{part}." for part in (one - other) + (other - one) or one)
            miss = Miss(prefix, _caller(), _plain(missed[0]), len(missed))
            self._pending.append((miss, {own[name]: digest(own[name]) for name in missed}))

    def look(self, step: OpenStep) -> None:
        """At the start of a step."""
        for miss, parameters in self._pending:  # Unless the script has since put that right.
            if all(digest(parameter) in (None, then) for parameter, then in parameters.items()):
                self._missed = self._missed or miss
        self._pending = []
        if not self._started:
            self._started = True
            for name, one in step.parameters.items():
                keys = [k for k in self._offered if name == k or name.endswith(f".{k}")]
                pairs = (pair for key in keys for pair in self._offered[key])
                offered = {found for found, source in pairs if source() is not one.parameter}
                if (own := digest(one.weight) if offered else None) in offered:
                    self._loaded.add(name)
                self._passed_over |= bool(offered - {own})
        if not torch_private.in_backward():
            self._follow_copies(step)

    def _follow_copies(self, step: OpenStep) -> None:
        """A module's parameters are in a dict too, so this finds modules and shadow dicts."""
        kinds = {(n.rpartition(".")[2], p.parameter.shape) for n, p in step.updated.items()}
        for table in live(dict):
            if not (table and _is_tensor(next(iter(dict.values(table))))):
                continue
            for key, value in list(dict.items(table)):
                named = isinstance(key, str) and _is_tensor(value) and not value.is_nested
                if not named or self._models.is_optimized(value) or nn.parameter.is_lazy(value):
                    continue
                if (key.rpartition(".")[2], value.shape) in kinds:
                    self._copies[id(table), key].append(digest(value))

    def state(self) -> Names:
        moved, still = 0, 0
        for seen in (seen for seen in self._copies.values() if len(seen) > 1):
            moved, still = moved + (len(set(seen)) > 1), still + (len(set(seen)) == 1)
        loaded = frozenset(self._loaded)
        return Names(
            self._prefix, self._where, moved, still, loaded, self._passed_over, self._missed
        )
