"""What the client, the agent and the ranks leave for each other in a launch directory."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import write_atomic
from ..result import Failure

LAUNCHER = "launcher"


@dataclass(frozen=True)
class Request:
    """Client to agent."""

    world_size: int
    port: int
    timeout: float
    fork: bool  # Fork the ranks from the agent, which has torch loaded, or start new interpreters.
    threads: int
    hosted: bool = False  # Start one process, in which a framework's launcher starts the ranks.
    deadline: float = 0.0  # For a hosted launch, by the wall clock, which its ranks share.


@dataclass
class Outcome:
    """How a launch ended. With no `failures`, `values` has each rank's return value."""

    timed_out: bool = False
    failures: list[Failure] = field(default_factory=list)  # The root cause comes first.
    values: list[Any] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    launcher_log: str = ""
    exposed: bool = False  # A framework's launcher ran with no network namespace around it.


@dataclass(frozen=True)
class LaunchDirectory:
    path: Path

    @property
    def launcher(self) -> "LaunchDirectory":
        """Where the process that runs a framework's launcher is rank 0 of a launch of its own."""
        return LaunchDirectory(self.path / LAUNCHER)

    def file(self, kind: str, rank: int | None = None) -> Path:
        return self.path / (kind if rank is None else f"rank{rank}.{kind}")

    def put(self, kind: str, value: object, rank: int | None = None) -> None:
        write_atomic(self.file(kind, rank), pickle.dumps(value))

    def get(self, kind: str, rank: int | None = None) -> Any:
        return pickle.loads(self.file(kind, rank).read_bytes())

    def has(self, kind: str, rank: int | None = None) -> bool:
        return self.file(kind, rank).exists()

    def text(self, kind: str, rank: int) -> str:
        file = self.file(kind, rank)
        return file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""
