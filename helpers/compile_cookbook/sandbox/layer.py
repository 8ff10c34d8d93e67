"""The sandbox of one run: the folder that takes its writes, and the way into it."""

import ctypes
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..core.system import scratch
from . import namespaces
from .overlay import Overlay

VARIABLE = "COMPILE_COOKBOOK_SANDBOX"  # native/sandbox.h has this name too.
NOT_SHARED = "compile-cookbook: this node cannot read the check's scratch folder"

# What the job's processes record for the report, each with a line of text.
Event = Literal[
    "outside_overlay",  # A process started on this node, where the overlay does not reach.
    "overlay_failed",  # The overlay could not copy this file.
    "cannot_contain_writes",  # This node has no Landlock, and so the run was ended.
    "cannot_contain_network",  # This node has no seccomp, and so the run was ended.
    "writes_not_contained",  # A node has no Landlock, and the run went on with --allow-writes.
    "disk_full",  # There was no room to write or copy this file.
    "no_permission",  # A plain launch would have been refused this file too.
    "static_program",  # This program does not load our library.
    "acts_outside",  # This program, such as sbatch or docker, was not run.
    "ssh",  # ssh ran, with --allow-network.
    "connection",  # A connection to this address was refused.
    "mapped",  # numpy was given this file to read only, where it had asked to write too.
    "mapped_written",  # The job then tried to write to it.
]


def _own_host() -> str:
    """The same text as `own_host` in native/settings.c."""
    return f"{socket.gethostname()}-{os.stat('/proc/self/ns/net').st_ino}"


@dataclass(frozen=True)
class Layer:
    directory: Path
    memory: Path  # Takes the writes under /dev/shm, so that shared memory stays in memory.
    shared: tuple[Path, ...]  # The scratch folder and the compile caches are written for real.
    cwd: Path
    stop: Path  # Creating this file ends the run.
    library: Path | None  # Without it, nothing at all is contained.
    users_preload: str  # The value of LD_PRELOAD in a plain launch.
    tries_overlay: bool
    is_enforced: bool  # Whether the kernel is asked to refuse what is not redirected.
    allow_writes: bool
    gateway_port: int | None  # None if the job may use the network.
    settings_for_job: Mapping[str, str]  # Environment variables.
    copies_mapped_files: bool

    @property
    def overlay(self) -> Overlay:
        return Overlay(self.directory, (*self.shared, self.memory), self.cwd)

    @property
    def upper(self) -> Path:
        """Takes the writes that no overlay takes. native/view.c describes what it holds."""
        return self.directory / "upper"

    def create(self) -> None:
        for name in ("upper", "events", "peers", "destinations", "build_locks"):
            (self.directory / name).mkdir(parents=True)
        (self.directory / "lock").touch()
        if self.library:
            self.memory.parent.mkdir(mode=0o700, exist_ok=True)
            self.memory.mkdir()

    def inherit(self, earlier: "Layer") -> None:
        """Start with the files that an earlier run wrote. That run's layer loses them."""
        self.overlay.inherit(earlier.overlay)
        earlier.upper.replace(self.upper)
        earlier.upper.mkdir()

    def substitute(self, path: Path, content: bytes) -> None:
        """Make the run find `content` in the file at `path`. Call this before the run starts."""
        for tree in (self.upper, self.overlay.substitutes):
            copy = tree / path.relative_to("/")
            # An earlier run whose files this one inherits may have left a link there.
            if not copy.resolve().is_relative_to(tree.resolve()):
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(path.stat().st_mode | 0o600)

    def variables(self) -> dict[str, str]:
        """For the job's environment."""
        if not self.library:
            return dict(self.settings_for_job)
        libraries = ":".join(filter(None, [self.users_preload, str(self.library)]))
        return {**self.settings_for_job, VARIABLE: str(self.directory), "LD_PRELOAD": libraries}

    def enter(self) -> None:
        """Confine this process and all that it starts. It must have loaded the library already.

        If that cannot be done, the process records why, and exits.
        """
        os.environ |= self.variables()
        if not self.library:
            return
        in_overlay = self.tries_overlay and self.overlay.enter()
        settings: list[tuple[str, object]] = [
            *{"library": self.library, "stop": self.stop}.items(),
            *{"upper": self.upper, "memory": self.memory}.items(),
            *(("direct", folder) for folder in (*self.shared, *self.overlay.layers())),
            *{"gateway_port": self.gateway_port, "gateway_host": _own_host()}.items(),
        ]
        switches = {
            "in_overlay": in_overlay,
            "needs_landlock": self.is_enforced and not in_overlay,
            "may_go_without_landlock": self.allow_writes,
            "blocks_network": self.gateway_port is not None,
        }
        settings += [(name, "") for name, is_on in switches.items() if is_on]
        text = "".join(f"{key}={value}\0" for key, value in settings)
        (self.directory / "settings").write_bytes(os.fsencode(text))
        ctypes.CDLL(None).compile_cookbook_enter(os.fsencode(self.directory))

    def join(self, pid: int) -> None:
        """Like `enter`, for a sandbox that the process `pid` on this machine has entered first."""
        os.environ |= self.variables()
        if self.had_overlay:
            namespaces.join(pid)
        if self.library:
            ctypes.CDLL(None).compile_cookbook_enter(os.fsencode(self.directory))

    @property
    def had_overlay(self) -> bool:
        return (self.directory / "covered.json").exists()

    def recorded(self, event: Event) -> list[str]:
        files = sorted((self.directory / "events").iterdir())
        entries = (entry for file in files for entry in os.fsdecode(file.read_bytes()).split("\0"))
        pairs = (entry.partition("=") for entry in entries)
        return list(dict.fromkeys(text for kind, _, text in pairs if kind == event))

    def release_build_locks(self) -> None:
        """Remove the lock files that the run held in the cache of C++ extensions when it ended."""
        for note in self.directory.glob("build_locks/*"):
            note.readlink().unlink(missing_ok=True)
            note.unlink()

    def discard(self) -> None:
        """Free the disk of what the run wrote, which may be whole checkpoints."""
        for folder in (*self.overlay.layers().values(), self.upper, self.memory):
            scratch.remove(folder)
