"""Run the commands of grids/one_gpu.yaml within its time limit, and write down what each gave."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import yaml

from compile_cookbook import Result
from compile_cookbook.commands.execute import RESULT_FILES
from compile_cookbook.core.system.files import make_new_directory, write_atomic
from compile_cookbook.launch.machine import Machine
from compile_cookbook.launch.processes import stop_descendants
from compile_cookbook.report import standing
from compile_cookbook.report.advice import Advice
from one_gpu_table import SUMMARY, Row

ROOT = Path(__file__).parents[1]
_SECONDS_TO_STOP = 10  # A command gets this long to clean up after itself.
_CORES_FOR_A_COMMAND = 3


def _row(line: str, folder: Path, status: int) -> Row:
    path = next(iter([*folder.glob("result.json"), *folder.rglob(RESULT_FILES)]), None)
    if path is None:
        return Row(line, "fails", f"no result, exit status {status}")
    found: Advice | Result
    if line.startswith("advise"):
        found = Advice.load(path)
        badge = standing.badge("pass" if found.best else "inconclusive", emulated=found.rehearsal)
    else:
        found = Result.load(path)
        badge = standing.badge_of(found)
    if status and badge.kind in ("use", "works"):
        badge = standing.Badge("fails", f"{badge.words}, and then exit status {status}")
    return Row(line, badge.kind, badge.words, found.device, found.hardware, found.versions["torch"])


@dataclass(frozen=True)
class _Grid:
    folder: Path
    device: str
    time_is_up: threading.Event

    def _command(self, line: str, folder: Path) -> list[str]:
        name, *words = shlex.split(line)
        if name == "run":
            own = ["--out", str(folder), "-p", "device", self.device]
        else:
            own = ["--json", str(folder / "result.json")]
            own += ["--device", "cpu"] if self.device == "cpu" else []
        return [str(Path(sys.executable).with_name("compile-cookbook")), name, *own, *words]

    def run(self, number: int, line: str) -> Row:
        if self.time_is_up.is_set():
            return Row(line, "unknown", "not reached")
        (folder := self.folder / f"{number:02}").mkdir()
        with (folder / "output.log").open("wb") as log:
            job = subprocess.Popen(self._command(line, folder), cwd=ROOT, stdout=log, stderr=log)
        while (status := job.poll()) is None:
            if self.time_is_up.wait(0.2):
                _stop(job)
                return Row(line, "unknown", "out of time")
        row = _row(line, folder, status)
        print(f"{row.words}: {line}", flush=True)
        return row


def _stop(job: subprocess.Popen[bytes]) -> None:
    job.send_signal(signal.SIGTERM)
    try:
        job.wait(_SECONDS_TO_STOP - 4)
    except subprocess.TimeoutExpired:
        stop_descendants(psutil.Process(job.pid))
        job.kill()
        job.wait()


def run_grid(path: Path, folder: Path, device: str) -> list[Row]:
    """Ctrl-C counts as the time limit, so the results so far are kept."""
    started, described = psutil.Process().create_time(), yaml.safe_load(path.read_bytes())
    grid, lines = _Grid(folder, device, threading.Event()), described["commands"]
    left = described["time_limit"] - _SECONDS_TO_STOP - (time.time() - started)
    signal.signal(signal.SIGALRM, lambda *_: grid.time_is_up.set())
    signal.signal(signal.SIGINT, lambda *_: grid.time_is_up.set())
    signal.signal(signal.SIGTERM, lambda *_: grid.time_is_up.set())
    signal.setitimer(signal.ITIMER_REAL, max(0.01, left))
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // _CORES_FOR_A_COMMAND)) as pool:
        rows = list(pool.map(grid.run, range(1, len(lines) + 1), lines))
    write_atomic(folder / SUMMARY, json.dumps(list(map(asdict, rows)), indent=1).encode() + b"\n")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/one-gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("cookbook-runs/one-gpu"))
    parser.add_argument("--grid", type=Path, default=ROOT / "grids" / "one_gpu.yaml")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not Machine.detect().gpus:
        parser.error("no GPU was found. `scripts/cookbook doctor` says why.")
    folder = make_new_directory(options.out.absolute())
    rows = run_grid(options.grid, folder, options.device)
    unfinished = sum(not row.device and row.kind == "unknown" for row in rows)
    print(f"{len(rows) - unfinished} of {len(rows)} commands finished. The results are in {folder}")
    kinds = {row.kind for row in rows}
    return 1 if kinds & {"fails", "warning"} else 3 if "unknown" in kinds else 0


if __name__ == "__main__":
    sys.exit(main())
