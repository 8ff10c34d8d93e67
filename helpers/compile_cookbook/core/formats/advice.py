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
    """One row of the advice: the eager run, or one order of compiling and wrapping."""

    name: str
    verdict: Verdict | None = None  # The row for the eager run has no verdict.
    reason: str = ""
    warnings: list[str] = field(default_factory=list)
    first_step: float | None = None  # Seconds, with an empty compile cache.
    seconds: list[float] = field(default_factory=list)  # The time of a step, in each round.
    # The time of an eager step, in the same rounds.
    eager_seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    prefixed_keys: bool | None = None
    not_timed: str = ""  # The reason, if this order passed and was still not timed.
    patch: str = ""  # A unified diff.
    places: list[str] = field(default_factory=list)  # Where the patch changes the script, in words.

    @property
    def ratios(self) -> list[float]:
        """For each round, this row's step time divided by the eager step time."""
        return [own / eager for own, eager in zip(self.seconds, self.eager_seconds, strict=True)]

    @property
    def gain(self) -> Gain:
        """Say how this row's speed compares with eager.

        A difference counts only if both quartiles show it and a sign test at the 5% level agrees.
        """
        ratios = self.ratios
        rounds = len(ratios)
        if rounds < LEAST_ROUNDS:
            return "not timed"
        low, _, high = quartiles(ratios)
        wins = sum(ratio < 1 for ratio in ratios)
        fewer = min(wins, rounds - wins)
        chance = 2 * sum(math.comb(rounds, k) for k in range(fewer + 1)) / 2**rounds
        if low <= 1 <= high or chance > 0.05:
            return "within the noise"
        return "faster" if high < 1 else "slower"

    def pays_after(self, eager: "Row") -> int | None:
        """Return how many steps it takes to make up for the time spent compiling."""
        if self.gain != "faster" or self.first_step is None or eager.first_step is None:
            return None
        pairs = zip(self.seconds, self.eager_seconds, strict=True)
        saved = statistics.median(theirs - own for own, theirs in pairs)
        return 1 + math.ceil(max(0.0, self.first_step - eager.first_step) / saved)


def choose(rows: list[Row]) -> Row | None:
    """Choose the order to advise, among those that pass with the fewest warnings.

    `rows` come in order of preference, starting with the script's own order or the one recommended
    for its stack. A later row wins only if it is clearly faster.
    """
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
    rehearsal: bool  # CUDA was emulated on the CPU.
    hardware: str
    versions: dict[str, str]
    eager: Row
    orders: list[Row] = field(default_factory=list)
    advised: str | None = None  # The name of the advised row in `orders`.
    own_compiles: list[str] = field(default_factory=list)
    files: Files | None = None
    network: Network | None = None
    seconds: float = 0.0

    @property
    def best(self) -> Row | None:
        return next((row for row in self.orders if row.name == self.advised), None)
