"""The result of a timing as plain data. docs/results.md describes each field."""

import statistics
from dataclasses import dataclass, field
from typing import Literal

# Timings go in this subfolder, since every JSON file directly in results_dir is a check's result.
FOLDER = "timings"
UNSHAPED = "unshaped"

Lane = Literal["forward", "backward", "optimizer", "collective"]


@dataclass(frozen=True)
class Span:
    lane: Lane
    start: float  # Milliseconds into the step.
    end: float


@dataclass
class OnLink:
    """The times of one variant at one speed of the network link."""

    link: str
    seconds: list[float] = field(default_factory=list)  # The time of a step, in each round.
    trace: list[Span] = field(default_factory=list)  # The trace of one step on rank 0.

    @property
    def hidden_share(self) -> float | None:
        """The share of the time in collectives that overlapped with the backward pass."""
        collectives = [span for span in self.trace if span.lane == "collective"]
        backward = [span for span in self.trace if span.lane == "backward"]
        if not (backward and (total := sum(span.end - span.start for span in collectives))):
            return None
        shared = (min(a.end, b.end) - max(a.start, b.start) for a in collectives for b in backward)
        return sum(length for length in shared if length > 0) / total


@dataclass
class Variant:
    name: str
    verdict: str  # The verdict of this variant's check.
    graphs: int
    cold_seconds: float | None = None  # The first step, with an empty compile cache.
    warm_seconds: float = 0.0
    peak_bytes: int = 0
    links: list[OnLink] = field(default_factory=list)
    label: str = ""  # The label of this variant's check. Text between backticks is code.
    recommended: bool = False

    @property
    def title(self) -> str:
        """What a report calls this variant: its label, or its name in words if it has no label."""
        return self.label or self.name.replace("_", " ")

    def on(self, link: str) -> OnLink:
        return next(found for found in self.links if found.link == link)


@dataclass(repr=False)
class TimingData:
    """The times of several variants that ran in turns. The first variant is the baseline."""

    name: str
    recipe: str
    world_size: int
    backend: str
    device: str
    dist_backend: str
    model: str
    precision: str
    batch_size: int
    hardware: str
    versions: dict[str, str]
    bound: str | None = None  # The name of the run with no communication.
    variants: list[Variant] = field(default_factory=list)
    # The time to all-reduce every gradient, with no computation beside it.
    all_reduce: list[OnLink] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def links(self) -> list[str]:
        return [found.link for found in self.all_reduce]

    def variant(self, name: str) -> Variant:
        return next(found for found in self.variants if found.name == name)

    def speed(self, name: str, link: str, against: str | None = None) -> list[float]:
        """For each round, how many times as fast `name` was as the baseline, or as `against`."""
        other = self.variant(against) if against else self.variants[0]
        pairs = zip(other.on(link).seconds, self.variant(name).on(link).seconds, strict=True)
        return [theirs / own for theirs, own in pairs]

    def communication(self, link: str) -> float | None:
        """Divide the time of the all-reduce alone by that of a step with no communication."""
        if self.bound is None:
            return None
        alone = next(found for found in self.all_reduce if found.link == link)
        step = self.variant(self.bound).on(link)
        return statistics.median(alone.seconds) / statistics.median(step.seconds)


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3


def within_noise(ratios: list[float]) -> bool:
    """Whether two variants tie, given the ratio of their speeds in each round.

    They tie if 1 lies between the quartiles, which means that each of them was the faster one in
    about a quarter of the rounds or more.
    """
    low, _, high = quartiles(ratios)
    return low <= 1 <= high


def spread(values: list[float]) -> str:
    """Format the median, followed by the lower and the upper quartile."""
    low, median, high = quartiles(values)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
