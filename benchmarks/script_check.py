"""How long `compile-cookbook check` takes beside two plain torchrun launches of the same job."""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import RESULTS, publish
from speed import BIN, interleave, two_launches

PLAIN_JOB = Path(__file__).with_name("plain_job.py")
LOADER_JOB = Path(__file__).with_name("loader_job.py")
MANY_TENSORS = Path(__file__).parents[1] / "tests" / "cases" / "many_tensors.py"
STEPS = "--steps=5"  # As many as plain_job.py takes.
# Each case has the options of the check, the script with its arguments, and the expected verdict.
CASES: dict[str, tuple[list[str], list[str | Path], str]] = {
    "quick": ([STEPS, "--quick"], [PLAIN_JOB, "{rendezvous}"], "pass"),
    "passing": ([], [PLAIN_JOB, "{rendezvous}"], "pass"),
    "every_question": ([], [LOADER_JOB, "{rendezvous}"], "pass"),
    "failing": ([], [PLAIN_JOB, "{rendezvous}", "--fault"], "mismatch"),
    "3000_tensors": (["--world-size=1"], [MANY_TENSORS, "3000", "--short"], "pass"),
}


def check(options: list[str], job: list[str | Path], verdict: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        words = [str(word).format(rendezvous=f"{directory}/ranks") for word in job]
        command = [str(BIN / "compile-cookbook"), "check", *options, *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if LOADER_JOB in job and "skipped" in done.stdout:
        sys.exit(f"Every question should be answered:\n{done.stdout}")
    if not done.stdout.partition("\n")[0].endswith(f": {verdict}"):
        sys.exit(f"The verdict should be {verdict}:\n{done.stdout}{done.stderr}")


def measure(name: str, rounds: int) -> dict[str, object]:
    options, job, verdict = CASES[name]
    launches = partial(two_launches, job, ranks=1 if "--world-size=1" in options else 2)
    return interleave(partial(check, options, job, verdict), launches, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=CASES, help="measure one case, and keep the others")
    options = parser.parse_args()
    stored = json.loads((RESULTS / "benchmarks" / "script_check.json").read_bytes())
    measured = {
        name: measure(name, options.rounds) if options.only in (None, name) else stored[name]
        for name in CASES
    }
    publish("script_check", measured)
