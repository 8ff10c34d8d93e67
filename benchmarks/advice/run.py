"""Run `advise` on public programs over an emulated 1 Gbit link, and measure its patches.

ROOT must hold NAME/src for each program of programs.yaml, at the commit given there, with the
inputs that make_inputs.py writes. Install requirements.txt with `pip install --target ROOT/site`,
and wandb, which the diffusers example imports, with `--target ROOT/site-wandb`.
"""

import argparse
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

import yaml

from compile_cookbook.core.formats.timings import quartiles
from compile_cookbook.core.settings import Settings
from compile_cookbook.core.system.files import write_atomic
from compile_cookbook.launch.machine import Machine, versions
from compile_cookbook.launch.network import free_port
from compile_cookbook.report.advice import Advice
from compile_cookbook.timing.link import Link

HERE = Path(__file__).parent.absolute()
RESULTS = HERE.parents[1] / "results" / "benchmarks" / "advice.json"
RANKS, ROUNDS, TIMEOUT = 2, 12, 600
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
# glibc keeps freed memory, so that no variant pays for page faults in every step.
ENVIRONMENT |= {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@dataclass(frozen=True)
class Program:
    root: Path
    source: Path
    line: str
    folder: str = "."
    emulated: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    one_process: str = ""
    repository: str = ""
    commit: str = ""

    def options(self, **variables: str) -> dict[str, Any]:
        own = {k: v.format(root=self.root, source=self.source) for k, v in self.environment.items()}
        paths = filter(None, [os.environ.get("PYTHONPATH"), own.get("PYTHONPATH")])
        own |= {"PYTHONPATH": os.pathsep.join(paths), "HF_HOME": str(self.root / "hf")}
        return {"cwd": self.source / self.folder, "env": os.environ | ENVIRONMENT | own | variables}

    def copy(self, folder: Path) -> "Program":
        return replace(self, source=Path(shutil.copytree(self.source, folder)))


@contextmanager
def launched(program: Program, log: Path) -> Iterator[list[TextIO]]:
    """Start the ranks, and yield a channel to each."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    meeting |= {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    with ExitStack() as stack:
        output, channels = stack.enter_context(log.open("w")), list[TextIO]()
        for rank in map(str, range(RANKS)):
            ours, theirs = socket.socketpair()
            words = [str(theirs.fileno()), str(program.emulated), *shlex.split(program.line)]
            process = subprocess.Popen(
                [sys.executable, HERE / "one_rank.py", *words],
                pass_fds=[theirs.fileno()],
                stdout=output,
                stderr=output,
                **program.options(RANK=rank, LOCAL_RANK=rank, **meeting),
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            theirs.close()
            ours.settimeout(TIMEOUT)
            channels.append(ours.makefile("rw", buffering=1))
        yield channels


def take_turns(programs: dict[str, Program], logs: Path) -> dict[str, list[float]]:
    """Return each program's mean step time in each round. Only one of them runs at a time."""
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    with ExitStack() as stack:
        jobs = {n: stack.enter_context(launched(p, logs / f"{n}.log")) for n, p in programs.items()}
        for channel in (channel for channels in jobs.values() for channel in channels):
            float(channel.readline())  # The rank has warmed up.
        for number in range(ROUNDS):
            for name in reversed(jobs) if number % 2 else jobs:
                for channel in jobs[name]:
                    print(file=channel, flush=True)
                seconds[name].append(max(float(channel.readline()) for channel in jobs[name]))
    return seconds


def speed(own: list[float], other: list[float]) -> list[float]:
    return [round(x, 3) for x in quartiles([b / a for a, b in zip(own, other, strict=True)])]


def advise(program: Program, out: Path) -> Advice:
    options = ["--device", "cpu", "--time-on-cpu"] if program.emulated else []
    options += ["--out", str(out), "--json", str(out / "advice.json")]
    command = [str(Path(sys.executable).with_name("compile-cookbook")), "advise", *options]
    subprocess.run([*command, *shlex.split(program.line)], check=True, **program.options())
    return Advice.load(out / "advice.json")


def runs_in_one_process(program: Program, log: Path) -> bool | None:
    """Only the patch is in question here, so Inductor's long compilation is left out."""
    if not program.one_process:
        return None
    command = [sys.executable, *shlex.split(program.one_process)]
    options = program.options(TORCH_BISECT_BACKEND="aot_eager")
    with log.open("w") as output:
        done = subprocess.run(command, stdout=output, stderr=output, timeout=TIMEOUT, **options)
    return done.returncode == 0


def measure(program: Program, out: Path) -> dict[str, Any]:
    advice = advise(program, out)
    assert advice.best is not None
    again = advice.confirmation
    ratios = again.ratios if again else advice.best.ratios_to(advice.original)
    with tempfile.TemporaryDirectory() as scratch:
        programs = {name: program.copy(Path(scratch, name)) for name in ("original", "patched")}
        where = programs["patched"].options()["cwd"]
        subprocess.run(["patch", "-p0"], input=advice.best.patch.encode(), cwd=where, check=True)
        if not program.repository:
            programs["by hand"] = replace(programs["original"], line="llama_by_hand.py")
        seconds = take_turns(programs, out)
        alone = runs_in_one_process(programs["patched"], out / "one process.log")
    found = {"repository": program.repository, "commit": program.commit}
    return found | {
        "emulated": program.emulated,
        "finding": advice.finding,
        "kept": [row.name for row in advice.orders if row.kept],
        "largest_part": advice.what_holds_it_back(),
        "verdict": advice.best.verdict,
        "checked": advice.checked,
        "own_one_process_line": alone,
        "advise_seconds": advice.seconds,
        "predicted": round(1 / quartiles(ratios)[1], 3),
        "measured": speed(seconds["patched"], seconds["original"]),
        "over_by_hand": speed(seconds["patched"], seconds["by hand"])
        if "by hand" in seconds
        else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("names", nargs="*", help="By default, all of them and then llama.")
    asked, link = parser.parse_args(), Link(1000)
    if link.obstacle:
        parser.error(link.obstacle)
    link.use(link.names[0])
    root, listed = asked.root.absolute(), yaml.safe_load((HERE / "programs.yaml").read_bytes())
    programs = {name: Program(root, root / name / "src", **one) for name, one in listed.items()}
    programs["llama"] = Program(root, HERE, "llama.py")
    for name in asked.names or programs:
        measured = measure(programs[name], Path(tempfile.mkdtemp(prefix=f"{name}-", dir=root)))
        stored = json.loads(RESULTS.read_bytes())["programs"] if RESULTS.exists() else {}
        hardware = Machine.detect().describe(Settings(device="cpu"))
        results = {"hardware": hardware, "versions": versions(), "rounds": ROUNDS}
        results["programs"] = stored | {name: measured}
        write_atomic(RESULTS, f"{json.dumps(results, indent=1)}\n".encode())
        print(name, measured, flush=True)


if __name__ == "__main__":
    main()
