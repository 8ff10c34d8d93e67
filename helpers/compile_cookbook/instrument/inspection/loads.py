"""Which parameters got their values from a state dict, and which a load passed over."""

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...core import torch_private
from ...core.observations import Miss
from .digest import weights_digest

PREFIX = re.compile(rf"(?<![^.])({'|'.join(sorted({*torch_private.WRAPPED_UNDER.values()}))})\.")


def plain_name(name: str) -> str:
    return PREFIX.sub("", name)


def is_tensor(value: object) -> bool:
    return issubclass(type(value), Tensor)  # isinstance would wake a lazy object.


@dataclass(frozen=True)
class _Offer:
    digest: str
    prefixed: bool
    source: Callable[[], object]  # The parameter that it was read from, if it was.


@dataclass(frozen=True)
class _Pending:
    miss: Miss
    parameters: list[tuple[Tensor, str | None]]  # With the values that they should have got.


class Loads:
    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self.passed_over = self.strips_prefix = False
        self.missed: Miss | None = None
        self._offers: defaultdict[str, list[_Offer]] = defaultdict(list)  # By plain name.
        self._pending: list[_Pending] = []

    def offer(self, state: Mapping[Any, Any], sources: Mapping[str, Tensor]) -> None:
        """The script has got hold of `state`."""
        for name, value in state.items():
            if isinstance(name, str) and is_tensor(value) and (found := weights_digest(value)):
                source = weakref.ref(sources[name]) if name in sources else lambda: None
                self._offers[plain_name(name)].append(
                    _Offer(found, name != plain_name(name), source)
                )

    def compare(self, parameters: Mapping[str, Tensor]) -> None:
        """With what was offered under the same names, or under their endings."""
        for name, parameter in parameters.items():
            parts = plain_name(name).split(".")
            keys = (".".join(parts[start:]) for start in range(len(parts)))
            offers = [
                o for k in keys for o in self._offers.get(k, ()) if o.source() is not parameter
            ]
            own = weights_digest(parameter) if offers else None
            if taken := [offer for offer in offers if offer.digest == own]:
                self.loaded.add(plain_name(name))
                self.strips_prefix |= all(offer.prefixed for offer in taken)
            self.passed_over |= len(taken) < len(offers)

    def note_load(
        self,
        own: Mapping[str, Tensor],
        state: Mapping[str, Any],
        missing: Sequence[str],
        where: str,
    ) -> None:
        """After `load_state_dict`."""
        loaded = {id(parameter) for name, parameter in own.items() if name not in missing}
        self._pending = [
            p for p in self._pending if any(id(t) not in loaded for t, _ in p.parameters)
        ]
        given = {plain_name(name): name for name in state if name not in own}
        if missed := [name for name in missing if name in own and plain_name(name) in given]:
            names = missed[0], given[plain_name(missed[0])]
            one, other = (Counter(PREFIX.findall(name)) for name in names)
            prefix = "".join(f"{part}." for part in (one - other) + (other - one) or one)
            wanted = [(own[n], weights_digest(state[given[plain_name(n)]])) for n in missed]
            wanted = [(t, None if d == weights_digest(t) else d) for t, d in wanted]
            miss = Miss(prefix, where, plain_name(missed[0]), len(missed))
            self._pending.append(_Pending(miss, wanted))

    def settle(self) -> None:
        """At the next step, a miss stands unless the script has copied the values by itself."""
        for pending in self._pending:
            if not any(want and weights_digest(t) == want for t, want in pending.parameters):
                self.missed = self.missed or pending.miss
        self._pending = []
