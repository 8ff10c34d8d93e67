"""What `advise` found, as plain data. docs/advise.md describes each field."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

from ..stacks import Stack
from .results import Files, Network, Verdict
from .timings import quartiles

LEAST_ROUNDS = 6  # With fewer, chance alone can put every round on one side.
Gain = Literal["faster", "slower", "within the noise", "not timed"]


@dataclass
class Row:
    """Eager, or one order."""

    name: str
    verdict: Verdict | None = None  # Eager has none.
    reason: str = ""
    warnings: list[str] = field(default_factory=list)
    first_step: float | None = None  # Seconds, with an empty compile cache.
    seconds: list[float] = field(default_factory=list)  # For a step, in each round.
    eager_seconds: list[float] = field(default_factory=list)  # In the same rounds.
    peak_bytes: int | None = None
    prefixed_keys: bool | None = None
    not_timed: str = ""  # Why, if it passed.
    patch: str = ""  # A unified diff.
    places: list[str] = field(default_factory=list)  # Of its changes, in words.

    @property
    def ratios(self) -> list[float]:
        """Its step time over eager's."""
        return [own / eager for own, eager in zip(self.seconds, self.eager_seconds, strict=True)]

    @property
    def gain(self) -> Gain:
        """A difference counts if both quartiles show it, and a sign test at 5% agrees."""
        if (rounds := len(ratios := self.ratios)) < LEAST_ROUNDS:
            return "not timed"
        low, _, high = quartiles(ratios)
        fewer = min(wins := sum(ratio < 1 for ratio in ratios), rounds - wins)
        chance = 2 * sum(math.comb(rounds, k) for k in range(fewer + 1)) / 2**rounds
        if low <= 1 <= high or chance > 0.05:
            return "within the noise"
        return "faster" if high < 1 else "slower"

    def pays_after(self, eager: "Row") -> int | None:
        """The number of steps that win back the longer first one."""
        if self.gain != "faster" or self.first_step is None or eager.first_step is None:
            return None
        pairs = zip(self.seconds, self.eager_seconds, strict=True)
        saved = statistics.median(theirs - own for own, theirs in pairs)
        return 1 + math.ceil(max(0.0, self.first_step - eager.first_step) / saved)


def choose(rows: list[Row]) -> Row | None:
    """The first that passes, the script's own or its stack's, unless one is clearly faster."""
    passed = [row for row in rows if row.verdict == "pass"]
    fewest = min((len(row.warnings) for row in passed), default=0)
    best = None
    for row in sorted(passed, key=lambda row: bool(row.not_timed)):
        if len(row.warnings) > fewest:
            continue
        timed = best is not None and "not timed" not in (row.gain, best.gain)
        if best is None or (timed and quartiles(row.ratios)[2] < quartiles(best.ratios)[0]):
            best = row
    return best


@dataclass(repr=False)
class AdviceData:
    name: str
    stack: Stack
    blocks: str
    world_size: int
    backend: str
    device: str
    rehearsal: bool
    hardware: str
    versions: dict[str, str]
    eager: Row
    orders: list[Row] = field(default_factory=list)
    advised: str | None = None  # The name of one of them.
    own_compiles: list[str] = field(default_factory=list)
    files: Files | None = None
    network: Network | None = None
    seconds: float = 0.0

    @property
    def best(self) -> Row | None:
        return next((row for row in self.orders if row.name == self.advised), None)
