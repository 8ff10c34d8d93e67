"""The DDP recipe and eager DDP, each tuned, on an emulated 1 Gbit link between two CPU ranks."""

import argparse
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from common import publish_timing, train
from compile_cookbook import Cookbook, Job

# Chosen before any tuning, so that the all-reduce takes about half as long as the compute.
BATCH_SIZES = {"small": 24, "vit": 6, "resnet50": 5}
WRAPPER: dict[str, Any] = {"cpp_wrapper": True}
# A name's first word is its family. Each setting that eager can take, it gets too.
CANDIDATES: dict[str, dict[str, dict[str, Any]]] = {
    "small": {
        "cap 1": {"cap": 1},
        "cap 1, 2 threads": {"cap": 1, "threads": 2},
        "cap 1, cpp_wrapper": {"cap": 1, "options": WRAPPER},
        "cap 1, per block": {"cap": 1, "blocks": True},
    },
    "vit": {
        "cap 2": {"cap": 2},
        "cap 2, cpp_wrapper": {"cap": 2, "options": WRAPPER},
        "cap 2, per block": {"cap": 2, "blocks": True},
    },
    "resnet50": {
        "cap 4": {"cap": 4},
        "cap 4, own layout": {"cap": 4, "options": {"layout_optimization": False}},
        "cap 4, per block": {"cap": 4, "blocks": True},
    },
}


def prepare(
    job: Job,
    *,
    compiled: bool = True,
    wrapped: bool = True,
    blocks: bool = False,
    cap: int | None = None,
    threads: int = 1,
    options: dict[str, Any] | None = None,
) -> nn.Module:
    torch.set_num_threads(threads)
    model = job.model()
    for part in (job.blocks(model) if blocks else [model]) if compiled else []:
        part.compile(backend=job.backend, options=options)
    return DDP(model, bucket_cap_mb=cap) if wrapped else model


def tune(model: str, rounds: int) -> None:
    book = Cookbook(
        "tuning",
        model=model,
        batch_size=BATCH_SIZES[model],
        device="cpu",
        variant_backend="inductor",
        steps=2,
        rounds=rounds,
    )
    names = []

    def enter(name: str, choices: dict[str, Any], **parameters: Any) -> None:
        function = partial(train, prepare=partial(prepare, **choices))
        print(book.check(name, function, recommended=False, **parameters), flush=True)
        names.append(name)

    for label, choices in {"": {}, **CANDIDATES[model]}.items():
        if not choices.keys() & {"options", "blocks"}:
            enter(f"eager {label}".strip(), {**choices, "compiled": False})
        enter(f"recipe {label}".strip(), choices)
    enter("off", {}, optimize_ddp=False)
    enter("bound", {"wrapped": False}, world_size=1)
    publish_timing(book.time(model, names, bound="bound", cold=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=list(BATCH_SIZES))
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    for model in options.model or BATCH_SIZES:
        tune(model, options.rounds)


if __name__ == "__main__":
    main()
