"""Comparing tables of recorded tensors: a run with what is expected, and a rank with its peers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ..observe.store import Stored
from ..result import Comparison, Kind
from .measure import FULL_PRECISION, Gauge, compare, compare_names, floored_sizes, gauges, rms

NO_GAUGE = Gauge(size=0.0, allowance=FULL_PRECISION.floor, judgeable=True)

Tensors = Mapping[str, Tensor | Stored | None]


def load(tensor: Tensor | Stored | None) -> Tensor | None:
    return tensor.load() if isinstance(tensor, Stored) else tensor


def sizes_of(tensors: Tensors) -> dict[str, tuple[float, int]]:
    loaded = ((name, load(tensor)) for name, tensor in tensors.items())
    return {name: (rms(t), t.numel()) for name, t in loaded if t is not None}


def compare_ranks(
    step: int,
    kind: Kind,
    actual: list[Tensors],
    expected: list[Tensors],
    gauge: Mapping[str, Gauge],
) -> Iterator[Comparison]:
    """Compare each rank's tensors with what is expected of that rank."""
    done: dict[tuple[object, ...], Comparison] = {}  # Replicas that agree are measured once.
    for rank, (have, want) in enumerate(zip(actual, expected, strict=True)):
        yield from compare_names(step, rank, kind, have, want)
        for name in (name for name in want if name in have):
            key = (name, have[name], want[name] if isinstance(want[name], Stored) else id(want))
            if key not in done:
                pair = load(have[name]), load(want[name])
                done[key] = compare(step, rank, kind, name, *pair, gauge.get(name, NO_GAUGE))
            yield replace(done[key], rank=rank)


def compare_replicas(
    step: int,
    ranks: Sequence[Mapping[str, Stored | None]],
    original: Callable[[int, str], int] = lambda rank, name: 0,
) -> Iterator[Comparison]:
    """Replicas get one all-reduce's result, so they are held to the floor at any precision.

    `original` gives the first rank that should hold the same numbers under that name.
    """
    gauge: dict[int, dict[str, Gauge]] = {}
    for rank, tensors in enumerate(ranks):
        for name, stored in tensors.items():
            if (first := original(rank, name)) == rank:
                continue
            if stored == ranks[first].get(name, stored):
                yield Comparison(step, rank, "replica", name, 0.0, FULL_PRECISION.floor)
                continue
            if first not in gauge:
                sizes = floored_sizes(sizes_of(ranks[first]), FULL_PRECISION)
                gauge[first] = gauges(sizes, dict.fromkeys(sizes, 0.0), FULL_PRECISION)
            pair = load(stored), load(ranks[first][name])
            yield compare(step, rank, "replica", name, *pair, gauge[first].get(name, NO_GAUGE))
