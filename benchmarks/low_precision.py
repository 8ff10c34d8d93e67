"""In bf16 with Inductor: do correct jobs pass, and is 2% on every gradient caught?"""

import argparse
import itertools
from collections import Counter
from pathlib import Path

from common import publish
from compile_cookbook import Result
from compile_cookbook.script.check import run_request
from compile_cookbook.script.request import ScriptRequest

MODELS = ("regression", "convolutions", "small", "llama")


def check(*arguments: object) -> Result:
    request = ScriptRequest.of(Path(__file__).with_name("low_precision_job.py"), arguments, steps=3)
    return run_request(request, find_cause=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    seeds, cells = parser.parse_args().seeds, []
    for model, precision in itertools.product(MODELS, ("autocast", "weights")):
        correct = [check(model, precision, seed, 1) for seed in range(seeds)]
        faulty = check(model, precision, 0, 1.02)
        rows = (row for result in correct for row in result.worst if row.kind == "gradient")
        worst = max(rows, key=lambda row: row.ratio)
        cells.append(
            {
                "model": model,
                "bf16": precision,
                "correct": Counter(result.verdict for result in correct),
                "tightest_gradient": {"error": worst.error, "allowance": worst.allowance},
                "two_percent": faulty.verdict,
                "factor": faulty.culprit and faulty.culprit.scale,
            }
        )
    publish("low_precision", {"seeds": seeds, "cells": cells})


if __name__ == "__main__":
    main()
