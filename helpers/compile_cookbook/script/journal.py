"""Progress lines and logs, written as a check runs so that they survive if it is interrupted."""

import time
from pathlib import Path

from ..core.system.files import claim_stem, safe_stem, write_new
from ..launch.protocol import LaunchDirectory
from ..report.progress import announce

_SECONDS_BETWEEN_COPIES = 0.2


class Journal:
    """Prints a line for each run. With `out`, it also copies the logs there as they grow."""

    def __init__(self, name: str, command: str, out: Path | None) -> None:
        self._name, self._started, self._next_copy = name, time.monotonic(), 0.0
        self._run: tuple[str, LaunchDirectory] | None = None
        self._copies: dict[Path, Path] = {}
        self._logs = out / "logs" if out else None
        # The names of this check's files in `out` all start with this stem.
        self.stem = safe_stem(f"{command}.{name}")
        if out:
            self.stem = claim_stem(self.stem, out / "{}.json", out / "logs" / "{}.runs.log")

    def start_run(self, number: int, label: str, name: str, directory: LaunchDirectory) -> None:
        self._run = name, directory
        line = f"{self._name}: run {number}, {label} ({time.monotonic() - self._started:.0f} s)"
        announce(line)
        if self._logs:
            with (self._logs / f"{self.stem}.runs.log").open(
                "a", errors="backslashreplace"
            ) as file:
                print(line, file=file)

    def copy_logs(self, *, now: bool = False) -> None:
        """Append the current run's new output to the copies. `now` skips the rate limit."""
        if not (self._logs and self._run) or not (now or time.monotonic() > self._next_copy):
            return
        self._next_copy, (name, directory) = time.monotonic() + _SECONDS_BETWEEN_COPIES, self._run
        logs = {path.stem: path for path in directory.path.glob("rank*.log")}
        for label, log in (logs | {"command": directory.launcher.file("log", 0)}).items():
            if not (log.exists() and log.stat().st_size):
                continue
            if log not in self._copies:
                self._copies[log] = write_new(self._logs / f"{self.stem}.{name}-{label}.log", b"")
            with log.open("rb") as source, self._copies[log].open("ab") as copy:
                source.seek(copy.tell())
                copy.write(source.read())
