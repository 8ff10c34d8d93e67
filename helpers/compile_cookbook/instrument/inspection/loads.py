"""This module tracks which parameters were loaded from a state dict, and which were skipped."""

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
    # `isinstance` would make a lazy proxy object load its target.
    return issubclass(type(value), Tensor)


@dataclass(frozen=True)
class _Offer:
    """This describes a tensor in a state dict that the script could load into a parameter."""

    digest: str
    prefixed: bool
    # This returns the parameter that the tensor was read from, if there is one.
    source: Callable[[], object]


@dataclass(frozen=True)
class _Pending:
    """A load skipped these parameters, but the script may still copy the values by itself."""

    miss: Miss
    # Each parameter comes with the digest of the values that it should have received.
    parameters: list[tuple[Tensor, str | None]]


class Loads:
    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self.passed_over = self.strips_prefix = False
        self.missed: Miss | None = None
        # The keys are names without wrapper prefixes.
        self._offers: defaultdict[str, list[_Offer]] = defaultdict(list)
        self._pending: list[_Pending] = []

    def offer(self, state: Mapping[Any, Any], sources: Mapping[str, Tensor]) -> None:
        """Note the tensors of a state dict that the script has obtained."""
        for name, value in state.items():
            if isinstance(name, str) and is_tensor(value) and (found := weights_digest(value)):
                source = weakref.ref(sources[name]) if name in sources else lambda: None
                self._offers[plain_name(name)].append(
                    _Offer(found, name != plain_name(name), source)
                )

    def compare(self, parameters: Mapping[str, Tensor]) -> None:
        """Note which parameters hold the values that a state dict had for them.

        A key matches a parameter if it equals the parameter's name or the last parts of that name.
        """
        for name, parameter in parameters.items():
            parts = plain_name(name).split(".")
            keys = (".".join(parts[start:]) for start in range(len(parts)))
            offers = [
                offer
                for key in keys
                for offer in self._offers.get(key, ())
                if offer.source() is not parameter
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
        """Note the parameters that `load_state_dict` missed only because of a wrapper's prefix."""
        loaded = {id(parameter) for name, parameter in own.items() if name not in missing}
        self._pending = [
            p for p in self._pending if any(id(t) not in loaded for t, _ in p.parameters)
        ]
        given = {plain_name(name): name for name in state if name not in own}
        if missed := [name for name in missing if name in own and plain_name(name) in given]:
            names = missed[0], given[plain_name(missed[0])]
            one, other = (Counter(PREFIX.findall(name)) for name in names)
            in_only_one_name = (one - other) + (other - one)
            prefix = "".join(f"{part}." for part in in_only_one_name or one)
            wanted = [(own[n], weights_digest(state[given[plain_name(n)]])) for n in missed]
            wanted = [
                (tensor, None if digest == weights_digest(tensor) else digest)
                for tensor, digest in wanted
            ]
            miss = Miss(prefix, where, plain_name(missed[0]), len(missed))
            self._pending.append(_Pending(miss, wanted))

    def settle(self) -> None:
        """At the next step, confirm each miss unless the script has copied the values itself."""
        for pending in self._pending:
            if not any(want and weights_digest(t) == want for t, want in pending.parameters):
                self.missed = self.missed or pending.miss
        self._pending = []
