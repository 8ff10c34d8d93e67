"""What `advise` found, as plain data. docs/advise.md describes each field."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from enum import StrEnum
from typing import Literal

from ..stacks import Stack
from .results import Files, Network, RankFacts, Verdict
from .timings import quartiles

BUDGET = 1800.0  # The seconds that all runs may take together, unless the user gives a number.
LEAST_ROUNDS = 6  # With fewer, chance alone can put every round on one side.
Gain = Literal["faster", "slower", "within the noise", "not timed"]

Finding = Literal["faster", "within the noise", "no gain", "waits for data", "not timed", "none"]
# Two launches of one script can differ by about this much, so a smaller gain is not believed.
LEAST_GAIN = 0.03


class Candidate(StrEnum):
    """What `advise` can try. `--only` takes these values, and advice files store them."""

    AS_WRITTEN = "as-written"
    MODEL = "model"
    BLOCKS = "blocks"
    FRAMEWORK = "framework"
    INSIDE_DDP = "inside-ddp"
    AROUND_DDP = "around-ddp"
    NO_COMPILE = "no-compile"
    # The candidates above say where compile goes. Those below are added to one of them.
    FULLGRAPH = "fullgraph"
    DYNAMIC = "dynamic"
    ATTENTION = "attention"
    BUCKETS = "buckets"
    FUSED = "fused"
    COMPILED_OPTIMIZER = "compiled-optimizer"
    BUCKET_VIEWS = "bucket-views"
    LOSS = "loss"
    REDUCE_OVERHEAD = "reduce-overhead"
    MAX_AUTOTUNE = "max-autotune"


@dataclass(frozen=True)
class Breakdown:
    """The seconds that a step spends on each kind of work, as a mean over the ranks."""

    compiled: float = 0.0
    eager: float = 0.0  # The forward and backward passes, where they are not compiled.
    communication: float = 0.0  # Only the time during which the rank could do nothing else.
    optimizer: float = 0.0
    data: float = 0.0  # Waiting for a DataLoader.
    loop: float = 0.0  # The rest of the training loop.

    @property
    def total(self) -> float:
        return sum(astuple(self))

    def share(self, part: str) -> float:
        return getattr(self, part) / self.total if self.total else 0.0


def is_for_debugging(backend: str) -> bool:
    """Such a backend generates no faster code, so a patch must not name it."""
    return bool(re.search("eager|debug|TESTING_ONLY", backend))


def steps_in_a_round(loader_workers: int) -> int:
    """A loader's workers deliver their batches in bursts, so a round has a step for each worker."""
    return max(1, min(8, loader_workers))


def is_one_sided(ratios: Sequence[float]) -> bool:
    """Return whether a sign test at the 5% level finds the ratios to lie on one side of 1."""
    wins = sum(ratio < 1 for ratio in ratios)
    fewer, rounds = min(wins, len(ratios) - wins), len(ratios)
    return 2 * sum(math.comb(rounds, k) for k in range(fewer + 1)) / 2**rounds <= 0.05


def gain_of(ratios: list[float]) -> Gain:
    """A difference in step time counts only if both quartiles show it and a sign test agrees."""
    if len(ratios) < LEAST_ROUNDS:
        return "not timed"
    low, _, high = quartiles(ratios)
    if low <= 1 <= high or not is_one_sided(ratios):
        return "within the noise"
    return "faster" if high < 1 else "slower"


@dataclass
class Row:
    """One row of the advice: the eager run, or one candidate."""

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
    # Older files have none of the fields below.
    candidate: Candidate | None = None
    builds_on: str = ""  # The name of the row whose patch this row's patch includes.
    why_tried: str = ""
    kept: bool = False  # Its change is part of the advised patch.
    why_kept: str = ""  # The reason, if the step times do not show it.
    ranks: list[RankFacts] = field(default_factory=list)  # Their lines are the unpatched script's.
    breakdown: Breakdown | None = None
    has_no_compile: bool = False  # Nothing is compiled once its patch is applied.

    @property
    def trains_correctly(self) -> bool:
        """A candidate that has no compile is right if its check finds nothing else to fail on."""
        return self.verdict == ("not_compiled" if self.has_no_compile else "pass")

    def ratios_to(self, other: "Row") -> list[float]:
        return [own / theirs for own, theirs in zip(self.seconds, other.seconds, strict=False)]

    @property
    def ratios(self) -> list[float]:
        """For each round, this row's step time divided by the eager step time."""
        return [own / eager for own, eager in zip(self.seconds, self.eager_seconds, strict=True)]

    @property
    def gain(self) -> Gain:
        """Say how this row's speed compares with eager."""
        return gain_of(self.ratios)

    def pays_after(self, original: "Row", first_step: float | None) -> int | None:
        """Return how many steps it takes to make up for a first step that took this long."""
        # In an older file, the eager row has no rounds of its own.
        pairs = zip(self.seconds, original.seconds or self.eager_seconds, strict=False)
        savings = [theirs - own for own, theirs in pairs]
        if first_step is None or original.first_step is None or self.gain != "faster":
            return None
        if (saved := statistics.median(savings)) <= 0 or first_step <= original.first_step:
            return None
        return 1 + math.ceil((first_step - original.first_step) / saved)


def choose(rows: list[Row]) -> Row | None:
    """Choose the order to advise, among those that pass with the fewest warnings.

    `rows` come in order of preference, starting with the script's own order or the one recommended
    for its stack. A later row wins only if it is clearly faster.
    """
    passed = [row for row in rows if row.trains_correctly]
    fewest = min((len(row.warnings) for row in passed), default=0)
    best = None
    for row in sorted(passed, key=lambda row: bool(row.not_timed)):
        if len(row.warnings) > fewest:
            continue
        timed = best is not None and "not timed" not in (row.gain, best.gain)
        if best is None or (timed and quartiles(row.ratios)[2] < quartiles(best.ratios)[0]):
            best = row
    return best


@dataclass
class Confirmation:
    """The script with and without the advised patch, timed again in launches that took turns."""

    # Each list has a list of rounds for each launch.
    seconds: list[list[float]] = field(default_factory=list)
    original_seconds: list[list[float]] = field(default_factory=list)

    def _by_launch(self) -> list[list[float]]:
        launches = zip(self.seconds, self.original_seconds, strict=True)
        return [[own / old for own, old in zip(*pair, strict=False)] for pair in launches]

    @property
    def ratios(self) -> list[float]:
        return [ratio for launch in self._by_launch() for ratio in launch]

    @property
    def gain(self) -> Gain:
        """The rounds of one launch share its luck, so every launch must show the difference."""
        medians = [statistics.median(launch) for launch in self._by_launch() if launch]
        if (gain := gain_of(self.ratios)) not in ("faster", "slower"):
            return gain
        is_large = abs(statistics.median(self.ratios) - 1) >= LEAST_GAIN
        agree = len(medians) > 1 and (max(medians) < 1 or min(medians) > 1)
        return gain if is_large and agree else "within the noise"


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
    # Older files have none of the fields below.
    finding: Finding | None = None
    confirmation: Confirmation | None = None
    not_tried: dict[str, str] = field(default_factory=dict)  # Each candidate, with the reason.
    out_of_time: bool = False
    checked: list[str] = field(default_factory=list)  # What the last checks of the patch showed.
    switches: list[str] = field(default_factory=list)  # Other ways to turn compile on.
    loader_workers: int = 0

    @property
    def original(self) -> Row:
        """The row of the script as it is."""
        own = (row for row in self.orders if row.candidate is Candidate.AS_WRITTEN)
        return next(own, self.eager)

    @property
    def best(self) -> Row | None:
        return next((row for row in self.orders if row.name == self.advised), None)

    @property
    def waits_for_data(self) -> bool:
        """With workers, any long wait means that the loader sets the pace of the whole job."""
        if not (parts := self.original.breakdown):
            return False
        return parts.share("data") >= (0.2 if self.loader_workers else 0.5)

    def decide(self) -> Finding:
        if not (best := self.best):
            return "none"
        confirmed = self.confirmation.gain if self.confirmation else "not timed"
        if confirmed == "faster":
            return "faster"
        if self.waits_for_data:
            return "waits for data"
        if self.out_of_time and self.confirmation and len(self.confirmation.seconds) < 2:
            return "not timed"
        ratios = best.ratios_to(self.original)
        # Only the launches that confirm a gain can make it the finding.
        gain = gain_of(ratios) if confirmed == "not timed" else confirmed
        if best.not_timed or gain == "not timed" or (gain == "faster" and self.out_of_time):
            return "not timed"
        return "no gain" if gain == "slower" or not best.patch else "within the noise"
