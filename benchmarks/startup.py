"""The time to the Llama's first step, cold and after a restart, with the start-up page's code."""

import argparse
import ast
import random
from functools import partial
from pathlib import Path
from typing import Any

import nbformat

from common import publish
from compile_cookbook import Cookbook

PAGE = Path(__file__).parents[1] / "notebooks/speed/startup.ipynb"
DEPTHS = (3, 32)
# For each variant: the page's function that compiles, and `optimize_ddp`.
IN_EVERY_ROUND = {
    "each block": ("compile_blocks", True),
    "whole model": ("compile_model", True),
    "whole model, cacheable backend": ("compile_cacheably", True),
}
ONCE = {
    "whole model, no DDPOptimizer": ("compile_model", False),
    "nested regions": ("compile_with_regions", True),
    "nested regions, no DDPOptimizer": ("compile_with_regions", False),
}


def functions_of_the_page() -> dict[str, Any]:
    cells = nbformat.read(PAGE, as_version=4).cells
    page = ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    page.body = [
        n for n in page.body if isinstance(n, ast.Import | ast.ImportFrom | ast.FunctionDef)
    ]
    names: dict[str, Any] = {"__name__": "startup_page"}
    exec(compile(page, PAGE.name, "exec"), names)
    return names


def start_twice(page: dict[str, Any], depth: int, variant: str) -> dict[str, object]:
    """Raises unless both starts pass parity."""
    compile_it, optimize_ddp = (IN_EVERY_ROUND | ONCE)[variant]
    book = Cookbook("startup", model="llama", depth=depth, device="cpu", steps=2, timeout=3600)
    train = partial(page["train"], compile_it=page[compile_it])
    result = book.check(compile_it, train, optimize_ddp=optimize_ddp, restart_after=1)
    cold, warm, hits = map(max, zip(*result.returned, strict=True))
    return {"cold": round(cold, 2), "warm": round(warm, 2), "aot_autograd_cache_hits": hits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, page, runs = parser.parse_args().rounds, functions_of_the_page(), []
    start_twice(page, 1, "each block")  # A machine's first compile also builds the C++ header.
    for number in range(rounds):
        turns = [(DEPTHS[-1], variant) for variant in IN_EVERY_ROUND]
        if number == 0:
            turns = [(depth, variant) for depth in DEPTHS for variant in IN_EVERY_ROUND | ONCE]
        random.Random(number).shuffle(turns)
        for depth, variant in turns:
            run = {"round": number, "blocks": depth, "variant": variant}
            runs.append(run | start_twice(page, depth, variant))
            print(runs[-1], flush=True)
        publish("startup", {"runs": runs})


if __name__ == "__main__":
    main()
