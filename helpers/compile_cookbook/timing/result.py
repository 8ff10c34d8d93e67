"""The result of a timing, and its JSON form. docs/results.md describes each field."""

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from ..errors import UsageError
from ..files import safe_stem, write_new
from ..plain import from_plain, to_plain

SCHEMA = 1
FOLDER = "timings"  # Under results_dir, whose own JSON files are all results of checks.
UNSHAPED = "unshaped"

Lane = Literal["forward", "backward", "optimizer", "collective"]


@dataclass(frozen=True)
class Span:
    lane: Lane
    start: float  # Milliseconds into the step.
    end: float


@dataclass
class OnLink:
    """One variant on one link."""

    link: str
    seconds: list[float] = field(default_factory=list)  # For a step, in each round.
    trace: list[Span] = field(default_factory=list)  # Of one step on rank 0.

    @property
    def hidden_share(self) -> float | None:
        """How much of the time spent in collectives ran beside the backward pass."""
        collectives = [span for span in self.trace if span.lane == "collective"]
        backward = [span for span in self.trace if span.lane == "backward"]
        if not (backward and (total := sum(span.end - span.start for span in collectives))):
            return None
        shared = (min(a.end, b.end) - max(a.start, b.start) for a in collectives for b in backward)
        return sum(length for length in shared if length > 0) / total


@dataclass
class Variant:
    name: str
    verdict: str  # Of its check.
    graphs: int
    cold_seconds: float | None = None  # The first step, with an empty compile cache.
    warm_seconds: float = 0.0
    peak_bytes: int = 0
    links: list[OnLink] = field(default_factory=list)

    def on(self, link: str) -> OnLink:
        return next(found for found in self.links if found.link == link)


@dataclass(repr=False)
class Timing:
    """Variants that took turns. The first is the baseline. It displays as a report."""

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
    bound: str | None = None  # The variant that does not communicate.
    variants: list[Variant] = field(default_factory=list)
    all_reduce: list[OnLink] = field(default_factory=list)  # Of every gradient, with no compute.
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        from ..report.timing import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from ..report.timing import as_html

        return as_html(self)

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
        """The time of the all-reduce alone, over the time of a step with no communication."""
        if self.bound is None:
            return None
        alone = next(found for found in self.all_reduce if found.link == link)
        step = self.variant(self.bound).on(link)
        return statistics.median(alone.seconds) / statistics.median(step.seconds)

    def to_json(self) -> str:
        return json.dumps({"schema": SCHEMA, **to_plain(self)}, allow_nan=False) + "\n"

    def save(self, results_dir: Path) -> Path:
        (directory := results_dir / FOLDER).mkdir(parents=True, exist_ok=True)
        stem = safe_stem(f"{self.recipe}.{self.name}")
        return write_new(directory / f"{stem}.json", self.to_json().encode())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            data = json.loads(Path(path).read_bytes())
            if (schema := data["schema"]) != SCHEMA:
                raise ValueError(f"it has schema {schema}, and this version reads {SCHEMA}")
            return from_plain(cls, data)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} cannot be read as a timing: {error}") from error


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3


def spread(values: list[float]) -> str:
    low, median, high = quartiles(values)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
