"""The result of a check, and its JSON form. docs/results.md describes each field."""

import json
import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from .errors import UsageError
from .files import safe_stem, write_atomic, write_new
from .plain import from_plain, to_plain

SCHEMA = 1
LAUNCHER_RANK = -1  # In a failure that belongs to a framework's launcher and to no rank.

Verdict = Literal[
    "pass", "mismatch", "not_compiled", "error", "timeout", "inconclusive", "unsupported"
]
Kind = Literal["loss", "gradient", "update", "buffer", "replica"]


@dataclass(frozen=True)
class Failure:
    rank: int
    summary: str
    story: str  # A traceback, a stack, or the end of the log.

    @property
    def who(self) -> str:
        return "the launcher" if self.rank == LAUNCHER_RANK else f"rank {self.rank}"


@dataclass(frozen=True)
class Comparison:
    """One tensor, at one step, on one rank. Errors are relative to the tensor's own size."""

    step: int
    rank: int
    kind: Kind
    name: str
    error: float
    allowance: float
    judgeable: bool = True  # False when rounding alone takes the allowance past its cap.
    problem: str | None = None  # Set when there is no distance to measure: "is missing".
    scale: float | None = None  # Set when the tensor is the expected one times this factor.

    @property
    def failed(self) -> bool:
        return self.problem is not None or self.error > self.allowance

    @property
    def ratio(self) -> float:
        return math.inf if self.problem else self.error / self.allowance


@dataclass(frozen=True)
class Bucket:
    index: int  # 0 is the first whose gradients are ready.
    bytes: int
    parameters: list[str]


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    where: str
    left_eager: str | None = None  # The function that Dynamo gave up on because of it.


@dataclass(frozen=True)
class Recompile:
    step: int
    function: str
    reason: str


@dataclass
class RankFacts:
    """What one rank built and what it compiled."""

    nesting: str = ""
    group_size: int | None = None
    mesh: str = ""
    held_share: float = 0.0
    compiled_share: float = 0.0
    graphs: int = 0
    uncompiled_steps: list[int] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    splits: list[list[Bucket]] = field(default_factory=list)
    ddp_buckets: list[Bucket] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    optimize_ddp: bool | str | None = None  # As the rank had it at step time.
    dist_backend: str = ""  # The process group's own.
    checkpoint: str = ""  # What came of loading the run's checkpoint into the plain model.


@dataclass(repr=False)
class Result:
    """One check. It displays as a report, and `print` gives `name: verdict`."""

    name: str
    recipe: str
    recommended: bool
    verdict: Verdict
    reason: str
    world_size: int
    backend: str
    optimize_ddp: bool | str
    device: str
    dist_backend: str
    mode: str
    model: str
    precision: str
    steps: int
    batch_size: int
    seed: int
    hardware: str
    versions: dict[str, str]
    tp_size: int = 1
    compiled_graphs: list[int] = field(default_factory=list)
    culprit: Comparison | None = None
    without_compile_too: bool | None = None
    worst: list[Comparison] = field(default_factory=list)
    control_worst: list[Comparison] = field(default_factory=list)
    compared: int = 0
    ranks: list[RankFacts] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    float32_flags: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    # These three are a script's.
    arguments: list[str] | None = None
    fix: str | None = None
    troubleshooting: str | None = None
    # Neither of these is part of the JSON.
    returned: list[Any] = field(default_factory=list, compare=False)
    logs: dict[str, str] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return f"{self.name}: {self.verdict}"

    def __repr__(self) -> str:
        from .report.text import render

        return render(self)

    def _repr_html_(self) -> str:
        from .report.html import render

        return render(self)

    @property
    def held_share(self) -> float:
        """The share of the parameters that a rank holds, on average."""
        return sum(facts.held_share for facts in self.ranks) / max(1, len(self.ranks))

    @property
    def checkpoint_loads(self) -> bool:
        """Whether what went to `job.record_checkpoint` gave the plain model the trained weights."""
        told = [facts.checkpoint for facts in self.ranks if facts.checkpoint]
        return bool(told) and all(text.startswith("loads") for text in told)

    def buckets(self) -> object:
        """A table of DDPOptimizer's pieces beside DDP's own buckets, for display."""
        from .report.buckets import BucketTable

        return BucketTable(self)

    def to_json(self) -> str:
        stored = {item.name: getattr(self, item.name) for item in fields(self) if item.compare}
        return json.dumps({"schema": SCHEMA, **to_plain(stored)}, indent=1, allow_nan=False) + "\n"

    def save(self, directory: Path) -> Path:
        """Write the JSON under a name that no other result has, and the logs beside it."""
        directory.mkdir(parents=True, exist_ok=True)
        stem = safe_stem(f"{self.recipe}.{self.name}")
        path = write_new(directory / f"{stem}.json", self.to_json().encode())
        for label, text in self.logs.items():
            if text:
                (directory / "logs").mkdir(exist_ok=True)
                write_atomic(directory / "logs" / f"{path.stem}.{label}.log", text.encode())
        return path

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            data = json.loads(Path(path).read_bytes())
            if (schema := data["schema"]) != SCHEMA:
                raise ValueError(f"it has schema {schema}, and this version reads {SCHEMA}")
            return from_plain(cls, data)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} cannot be read as a result: {error}") from error
