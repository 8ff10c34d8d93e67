"""The sandbox of a whole check: how each run is contained, and what the report may claim."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import UsageError
from ..core.formats.results import Network, Protection
from ..core.system import scratch
from ..core.system.paths import portable
from . import library, trackers
from .caches import shared_caches, variables_for_job
from .gateway import Gateway
from .layer import NOT_SHARED, Layer
from .refusals import refused_writes
from .written import Written, written_by

_STRONGEST_FIRST: list[Protection] = ["overlay", "read_only", "landlock", "none"]
_WROTE_TO_READ_ONLY_MEMORY = re.compile(r"Segmentation fault|SIGSEGV|signal 11\b|Bad address")
_DISK_FULL = re.compile("no space left on device|disk quota exceeded|file write failed", re.I)
_NEARLY_FULL_BYTES = 16 << 20
_ALLOW_WRITES = (
    "To run it all the same, pass --allow-writes. The job may then change your files in each run."
)


@dataclass(frozen=True)
class Options:
    program: Path  # The script, or the program that a command starts with.
    is_command: bool
    allow_writes: bool
    allow_network: bool

    @property
    def on_cluster(self) -> bool:
        return self.is_command and library.is_cluster(self.program)


@dataclass(frozen=True)
class Ending:
    """What the sandbox needs to know about how a run ended."""

    output: str  # Everything that it printed, and its errors.
    failed: bool
    timed_out: bool
    started_ranks: bool


@dataclass
class Interference:
    """What the sandbox did that a job may not have survived."""

    refused: list[str] = field(default_factory=list)  # Files.
    stopped: list[str] = field(default_factory=list)  # Requests and connections.

    def add(self, other: "Interference") -> None:
        self.refused = list(dict.fromkeys(self.refused + other.refused))
        self.stopped = list(dict.fromkeys(self.stopped + other.stopped))


def library_for(options: Options) -> Path | None:
    """None if there is none, and the user has agreed to go without it."""
    if options.program.name in ("ssh", "pdsh") and not options.allow_writes:
        raise UsageError(
            f"{options.program.name} starts the job on another machine without the check's "
            f"environment, so nothing there would protect your files. Log in to that machine, and "
            f"run the check there. {_ALLOW_WRITES}"
        )
    try:
        return library.build(on_cluster=options.on_cluster)
    except library.NoLibrary as reason:
        if options.allow_writes and options.allow_network:
            return None
        raise UsageError(
            f"The job cannot be kept away from your files and the network, because {reason}. To "
            f"run it with no protection, pass both --allow-writes and --allow-network."
        ) from None


class Sandbox:
    def __init__(
        self, options: Options, built: Path | None, folder: Path, gateway: Gateway | None
    ) -> None:
        self._options, self._scratch, self._gateway = options, folder, gateway
        self.cwd = Path.cwd().resolve()
        own = (self.cwd, options.program.resolve(), Path.home(), folder)
        caches = (c for c in shared_caches() if not any(path.is_relative_to(c) for path in own))
        self._shared = (folder, *caches)
        # The job's programs load a copy, since a script may clear the cache that has the original.
        if built and not options.on_cluster and library.can_preload_from(folder):
            built = Path(shutil.copy(built, folder))
        self.library = built
        self._tries_overlay = self._is_enforced = True
        self._copies_mapped_files = False
        self.layers: list[Layer] = []
        self.protection: Protection = "overlay"  # The weakest that any run had, on any node.
        self.in_any_run, self.in_failed_runs = Interference(), Interference()

    def new_layer(self, name: str, stop: Path) -> Layer:
        directory, gateway = self._scratch / "files" / name, self._gateway
        settings = variables_for_job()
        if gateway:
            settings |= trackers.switched_off(directory) | gateway.variables
        layer = Layer(
            directory=directory,
            memory=scratch.in_memory(self._scratch) / name,
            shared=self._shared,
            cwd=self.cwd,
            stop=stop,
            library=self.library,
            users_preload=os.environ.get("LD_PRELOAD", ""),
            tries_overlay=self._tries_overlay,
            is_enforced=self._is_enforced,
            allow_writes=self._options.allow_writes,
            gateway_port=gateway.port if gateway else None,
            settings_for_job=settings,
            copies_mapped_files=self._copies_mapped_files,
        )
        layer.create()
        if gateway:
            gateway.start_run(directory / "destinations")
        self.layers.append(layer)
        return layer

    def review(self, layer: Layer, ending: Ending) -> Written | None:
        """What the run wrote, or None if it must be repeated in a sandbox that suits it better.

        Raises UsageError if the job cannot be run safely on this machine.
        """
        layer.release_build_locks()
        self._refuse_what_cannot_run(layer, ending)
        written = written_by(layer)
        self.protection = max(self.protection, _protection_of(layer), key=_STRONGEST_FIRST.index)
        refused = list(map(portable, refused_writes(layer, ending.output, written.new)))
        if layer.had_overlay and self._overlay_was_in_the_way(layer, ending):
            self._tries_overlay = False
        elif _wrote_to_a_mapped_file(layer, ending, written):
            self._copies_mapped_files = True
        elif refused and ending.failed and self._options.allow_writes:
            self._tries_overlay = self._is_enforced = False
        else:
            found = Interference(refused, self._stopped(layer, ending))
            self.in_any_run.add(found)
            if ending.failed:
                self.in_failed_runs.add(found)
            return written
        return None

    def network(self) -> Network:
        if not self._gateway:
            return Network(allowed=True)
        return Network(False, sorted(self._gateway.downloaded_from), self.in_any_run.stopped)

    def _stopped(self, layer: Layer, ending: Ending) -> list[str]:
        if not self._gateway:
            return []
        found = self._gateway.stopped + [
            f"a connection to {a}" for a in layer.recorded("connection")
        ]
        # This is the error with which the kernel refuses a program that bypasses the library.
        if not found and re.search(os.strerror(errno.ENETUNREACH), ending.output, re.IGNORECASE):
            return ["a connection that bypassed the C library"] if ending.failed else []
        return found

    def _overlay_was_in_the_way(self, layer: Layer, ending: Ending) -> bool:
        if layer.recorded("outside_overlay") or layer.recorded("overlay_failed"):
            return True
        # The first is a file of another owner, and the second a folder that autofs cannot mount.
        errors = map(os.strerror, (errno.EOVERFLOW, errno.ELOOP))
        if ending.failed and any(error in ending.output for error in errors):
            return True
        # A scheduler may refuse a client that runs in a user namespace.
        never_started = ending.failed and not (ending.timed_out or ending.started_ranks)
        return self._options.on_cluster and never_started

    def _refuse_what_cannot_run(self, layer: Layer, ending: Ending) -> None:
        tmpdir = tempfile.gettempdir()
        if NOT_SHARED in ending.output:
            raise UsageError(
                f"A process of the job could not read the check's scratch folder in {tmpdir}, so "
                f"it could be neither watched nor contained, and it exited before it did anything. "
                f"Point TMPDIR at a folder that every node shares."
            )
        if nodes := layer.recorded("cannot_contain_writes"):
            raise UsageError(
                f"The job was not run on {', '.join(nodes)}, because nothing there can keep it "
                f"from changing your files. That takes an overlay mount or Landlock, which Linux "
                f"has had since 5.13, and neither could be used. {_ALLOW_WRITES}"
            )
        if nodes := layer.recorded("cannot_contain_network"):
            raise UsageError(
                f"The job was not run on {', '.join(nodes)}, because seccomp is not available "
                f"there to keep it from sending. To let it use the network, pass --allow-network."
            )
        if programs := layer.recorded("acts_outside"):
            raise UsageError(
                f"The job calls {programs[0]}, which would act on real jobs that the check can "
                f"neither watch nor stop, so that call was refused. Run the check inside the job "
                f"or the container, around its srun or torchrun line."
            )
        if ending.failed and (what := self._did_not_fit(layer, ending)):
            raise UsageError(
                f"There was no room in {tmpdir} for {what}. To keep your own files unchanged, the "
                f"check puts there all that the job writes or downloads, and a copy of each file "
                f"that it opens for writing. Point TMPDIR at a folder on a larger disk."
            )

    def _did_not_fit(self, layer: Layer, ending: Ending) -> str | None:
        if files := [name for name in layer.recorded("disk_full") if "/dev/shm/" not in name]:
            return portable(files[0])
        if self._gateway and any(map(_DISK_FULL.search, self._gateway.downloads.errors())):
            return "a download"
        is_full = shutil.disk_usage(self._scratch).free < _NEARLY_FULL_BYTES
        # A program may have removed its half-written file, and so made room again.
        says_so = _DISK_FULL.search(ending.output) and not re.search("/dev/|shm", ending.output)
        return "what the job wrote" if is_full or says_so else None


def _protection_of(layer: Layer) -> Protection:
    is_enforced = layer.library and layer.is_enforced
    if not is_enforced or layer.recorded("writes_not_contained") or layer.recorded("ssh"):
        return "none"
    if not layer.had_overlay:
        return "landlock"
    covers_cwd = any(map(layer.cwd.is_relative_to, layer.overlay.layers()))
    return "overlay" if covers_cwd and not any(layer.upper.iterdir()) else "read_only"


def _wrote_to_a_mapped_file(layer: Layer, ending: Ending, written: Written) -> bool:
    """See `adapters`. A pool of workers hangs if one of them dies of a segmentation fault."""
    if not (mapped := set(map(Path, layer.recorded("mapped")))):
        return False
    crashed = ending.timed_out or _WROTE_TO_READ_ONLY_MEMORY.search(ending.output)
    return bool(crashed or layer.recorded("mapped_written") or mapped & written.changed)


@contextmanager
def open_sandbox(options: Options, built: Path | None, folder: Path) -> Iterator[Sandbox]:
    """`built` is what `library_for` returned, and `folder` is the check's scratch folder."""
    folder = folder.resolve()
    gateway = None if options.allow_network else Gateway(folder / "downloads")
    with ExitStack() as cleanup:
        if gateway:
            cleanup.callback(gateway.close)
        sandbox = Sandbox(options, built, folder, gateway)
        try:
            yield sandbox
        finally:
            for layer in sandbox.layers:
                layer.release_build_locks()
