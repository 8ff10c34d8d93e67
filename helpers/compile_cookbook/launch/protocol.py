"""The files through which the client, the agent and the ranks of a launch communicate."""

import pickle
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from ..core.formats.results import Failure
from ..core.system.files import write_atomic
from ..sandbox.layer import Layer

LAUNCHER = "launcher"
HASH_SEEDS = ("1", "2")
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def python_code(module: str, call: str = "start(*sys.argv[1:])") -> str:
    """Return the source of a program that imports `module` and makes `call` in it.

    Garbage collection is off during the import, which it would slow down by a fifth.
    """
    imports = f"import gc, sys; gc.disable(); import {module} as m; gc.freeze(); gc.enable()"
    return f"{imports}; m.{call}"


def hash_seed(rank: int) -> str:
    """Return the PYTHONHASHSEED of a rank.

    Ranks whose numbers differ in one bit get different seeds. So if the sizes of a device mesh are
    powers of two, each of its process groups contains both seeds.
    """
    return HASH_SEEDS[rank.bit_count() % 2]


@dataclass(frozen=True)
class Announcement:
    """Tells the agent that watches a launch which process a rank is running in."""

    host: str
    pid: int
    started: float
    world_size: int
    # Whether the framework kills the process once its function has returned, as Ray does.
    is_pooled: bool

    @classmethod
    def of(cls, pid: int, world_size: int, *, is_pooled: bool = False) -> Self:
        started = psutil.Process(pid).create_time()
        return cls(socket.gethostname(), pid, started, world_size, is_pooled)

    def local_process(self) -> psutil.Process | None:
        """Return the rank's process, or None if it is on another machine or no longer exists."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.host == socket.gethostname() and abs(process.create_time() - self.started) < 2:
                return process
        return None


@dataclass(frozen=True)
class Command:
    """A command line that the user gave, and that starts its own ranks."""

    argv: list[str]
    cwd: str
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Request:
    """What the client asks an agent to launch."""

    world_size: int
    port: int
    timeout: float
    threads: int
    # If this is true, the agent starts one process, in which a framework's launcher starts the
    # ranks.
    hosted: bool = False
    # When a framework's launcher or a command starts the ranks, they share this Unix time as their
    # deadline. If it is 0, `timeout` counts from the start of the launch.
    deadline: float = 0.0
    two_hash_seeds: bool = False  # Whether the ranks get PYTHONHASHSEED from `hash_seed`.
    agents: int = 1  # Forked ranks need one agent for each hash seed.
    # These variables are added to the ranks' environment.
    variables: Mapping[str, str] = field(default_factory=dict)
    poll_seconds: float = 0.02
    command: Command | None = None
    layer: Layer | None = None  # The sandbox to run in.
    peer_stacks: bool = False  # Whether to collect the other ranks' stacks when one rank fails.

    def ranks_of_agent(self, agent: int) -> list[int]:
        """Return the ranks that the first (0) or the second (1) agent starts."""
        ranks = range(self.world_size)
        return [rank for rank in ranks if self.agents == 1 or hash_seed(rank) == HASH_SEEDS[agent]]

    def environment(self, rank: int, run_id: str) -> dict[str, str]:
        """Return the variables that torchrun sets on one node, with every socket on loopback."""
        loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
        loopback["MASTER_ADDR"] = "127.0.0.1"
        if self.hosted:
            return {**loopback, **self.variables}
        values = {
            **loopback,
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), self.world_size),
            "ROLE_NAME": "default",
            "GROUP_RANK": 0,
            "GROUP_WORLD_SIZE": 1,
            "MASTER_PORT": self.port,
            "OMP_NUM_THREADS": self.threads,
            "TORCHELASTIC_RUN_ID": run_id,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        if self.two_hash_seeds:
            values["PYTHONHASHSEED"] = hash_seed(rank)
        return {name: str(value) for name, value in {**values, **self.variables}.items()}


@dataclass
class Outcome:
    """How a launch ended. If there are no `failures`, `values` has each rank's return value."""

    timed_out: bool = False
    failures: list[Failure] = field(default_factory=list)  # The root cause comes first.
    values: list[Any] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    world_size: int = 0  # How many ranks a command turned out to start.
    launcher_log: str = ""
    # Whether a framework's launcher ran outside a network namespace, where other machines could
    # reach its sockets.
    exposed: bool = False


@dataclass(frozen=True)
class LaunchDirectory:
    """The files of one launch. Each has a `kind`, and belongs to one rank or to all of them.

    `put` and `get` write and read pickled values. `text` reads plain files, such as a log.
    """

    path: Path

    @property
    def launcher(self) -> "LaunchDirectory":
        """The directory of the framework's launcher or of the command, which is rank 0 in it."""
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
