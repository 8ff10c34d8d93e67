"""The speed page's tables of the time to the first step, from benchmarks/startup.py."""

import json
import statistics
from pathlib import Path
from typing import Any

from markup import table, text

_VARIANTS = {
    "each block": "Each block",
    "whole model": "The whole model",
    "whole model, cacheable backend": "The whole model, with the cacheable backend",
    "whole model, no DDPOptimizer": "The whole model, without DDPOptimizer",
    "nested regions": "Nested regions",
    "nested regions, no DDPOptimizer": "Nested regions, without DDPOptimizer",
}


def _measured(directory: Path) -> Any:
    return json.loads((directory.parent / "benchmarks/startup.json").read_bytes())


def startup(directory: Path) -> str:
    measured = _measured(directory)
    runs = measured["runs"]
    depths, rows = sorted({run["blocks"] for run in runs}), []
    for variant, words in _VARIANTS.items():
        cells = []
        for depth in depths:
            own = [run for run in runs if (run["variant"], run["blocks"]) == (variant, depth)]
            cold, warm = (statistics.median(run[key] for run in own) for key in ("cold", "warm"))
            cells.append(f"{cold:.0f} s, then {warm:.1f} s")
        rows.append([words, *cells])
    heading = ["What is compiled", *(f"{depth} blocks: cold, then warm" for depth in depths)]
    where = f"These ran on {measured['hardware']}, with torch {measured['versions']['torch']}."
    return f"{text(where)}\n\n{table(heading, rows)}"


def restarts(directory: Path) -> str:
    """How much sooner each restart was than the cold start of the whole model in its round."""
    runs = _measured(directory)["runs"]
    depth, rows = max(run["blocks"] for run in runs), []
    runs = [run for run in runs if run["blocks"] == depth]
    cold = {run["round"]: run["cold"] for run in runs if run["variant"] == "whole model"}
    for variant, words in _VARIANTS.items():
        ratios = [cold[run["round"]] / run["warm"] for run in runs if run["variant"] == variant]
        if len(ratios) == len(cold):  # The other variants ran only in the first round.
            median = statistics.median(ratios)
            rows.append([words, f"{median:.1f} ({min(ratios):.1f} to {max(ratios):.1f})"])
    figure = f"Times sooner than a cold start of the whole model: median and range of {len(cold)}"
    return table([f"Warm start at {depth} blocks", f"{figure} rounds"], rows)
