"""How long a check takes beside two plain torchrun launches, and `run ddp` with a cold cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from common import publish, spread, train
from compile_cookbook import Cookbook

BIN = Path(sys.executable).parent
PLAIN_JOB = (str(Path(__file__).with_name("plain_job.py")), "{rendezvous}")


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def call(command: list[str | Path], **environment: str) -> None:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, timeout=1800)
    if done.returncode:
        sys.exit(f"{command} failed:\n{(done.stdout + done.stderr).decode()}")


def two_launches(job: Sequence[str | Path] = PLAIN_JOB, ranks: int = 2) -> None:
    for _ in range(2):
        with tempfile.TemporaryDirectory() as directory:
            # Both rendezvous go through files, since torchrun's store listens on every interface.
            command: list[str | Path] = [BIN / "torchrun", f"--nproc-per-node={ranks}"]
            command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
            command += [f"--rdzv-endpoint={directory}/agents", "--local-addr=127.0.0.1"]
            command += [str(word).format(rendezvous=f"{directory}/ranks") for word in job]
            call(command, GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")


def cold_run() -> None:
    with tempfile.TemporaryDirectory() as directory:
        command: list[str | Path] = [BIN / "compile-cookbook", "run", "ddp", "-p", "device", "cpu"]
        # Inductor keeps its precompiled headers under TMPDIR whatever its cache directory is.
        cache = {"TMPDIR": directory, "TORCHINDUCTOR_CACHE_DIR": f"{directory}/cache"}
        call([*command, "--out", directory], **cache)


def interleave(
    check: Callable[[], object], launches: Callable[[], object], rounds: int
) -> dict[str, object]:
    sides = {"check": check, "two_launches": launches}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds + 1):
        for name in sorted(sides, reverse=number % 2 == 1):
            taken = seconds(sides[name])
            if number:  # Round 0 warms both sides.
                times[name].append(taken)
    ratios = [a / b for a, b in zip(times["check"], times["two_launches"], strict=True)]
    return {
        "rounds": rounds,
        "check_seconds": spread(times["check"]),
        "two_launches_seconds": spread(times["two_launches"]),
        "ratio": spread(ratios),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold-runs", type=int, default=1)
    options = parser.parse_args()
    book = Cookbook(backend="aot_eager", device="cpu")
    measured = interleave(lambda: book.check("speed", train), two_launches, options.rounds)
    cold = [round(seconds(cold_run)) for _ in range(options.cold_runs)]
    publish("speed", {**measured, "cold_run_ddp_seconds": cold})


if __name__ == "__main__":
    main()
