"""Check the recommended recipe over many seeds. Any verdict but `pass` is a false alarm."""

import argparse
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from common import publish, train
from compile_cookbook import Cookbook
from compile_cookbook.workloads import small_transformer

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "AdamW": partial(torch.optim.AdamW, lr=3e-3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = parser.parse_args().seeds
    cells, alarms = [], 0
    for precision, optimizer in itertools.product(("fp32", "bf16"), OPTIMIZERS):
        workload = replace(small_transformer(), optimizer=OPTIMIZERS[optimizer])
        book = Cookbook(variant_backend="inductor", device="cpu", model=workload)
        results = [
            book.check("seed", train, recommended=False, precision=precision, seed=seed)
            for seed in range(seeds)
        ]
        for result in results:
            if result.verdict != "pass":
                alarms += 1
                print(f"seed {result.seed}: {result!r}", file=sys.stderr)
        rows = [row for result in results for row in result.worst]
        cells.append(
            {
                "precision": precision,
                "optimizer": optimizer,
                "verdicts": Counter(result.verdict for result in results),
                "largest_share_of_allowance": round(max(row.ratio for row in rows), 2),
                "largest_gradient_error": max(row.error for row in rows if row.kind == "gradient"),
                "runs_with_a_nudged_step": sum(bool(result.notes) for result in results),
            }
        )
    publish("false_alarms", {"backend": "inductor", "seeds": seeds, "cells": cells})
    sys.exit(1 if alarms else 0)


if __name__ == "__main__":
    main()
