"""How long `compile-cookbook check` takes beside two plain torchrun launches of the same steps."""

import argparse
import tempfile
from pathlib import Path

from common import publish
from speed import BIN, call, interleave, two_launches

STEPS = "5"  # As plain_job.py takes.


def check() -> None:
    with tempfile.TemporaryDirectory() as directory:
        script = Path(__file__).with_name("plain_job.py")
        call([BIN / "compile-cookbook", "check", "--steps", STEPS, script, f"{directory}/ranks"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    publish("script_check", interleave(check, two_launches, parser.parse_args().rounds))
