"""The speed page's tables of the time to the first step, from benchmarks/startup.py."""

import json
import statistics
from pathlib import Path
from typing import Any

from markup import table, text

# The times by which a restart should beat a cold compile of the whole model.
_TARGETS = {"each block": 30, "whole model": None, "whole model, cacheable backend": 5}


def _measured(directory: Path) -> Any:
    return json.loads((directory.parent / "benchmarks/startup.json").read_bytes())


def startup(directory: Path) -> str:
    measured = _measured(directory)
    runs = measured["runs"]
    depths, rows = sorted({run["blocks"] for run in runs}), []
    for variant in sorted({run["variant"] for run in runs}):
        cells = []
        for depth in depths:
            own = [run for run in runs if (run["variant"], run["blocks"]) == (variant, depth)]
            cold, warm = (statistics.median(run[key] for run in own) for key in ("cold", "warm"))
            cells.append(f"{cold:.0f} s, then {warm:.1f} s")
        rows.append([text(variant), *cells])
    heading = ["Compiled as", *(f"{depth} blocks: cold, then warm" for depth in depths)]
    where = f"On {measured['hardware']}, torch {measured['versions']['torch']}."
    return f"{text(where)}\n\n{table(heading, rows)}"


def restarts(directory: Path) -> str:
    runs = _measured(directory)["runs"]
    depth, rows = max(run["blocks"] for run in runs), []
    runs = [run for run in runs if run["blocks"] == depth]
    cold = {run["round"]: run["cold"] for run in runs if run["variant"] == "whole model"}
    for variant, target in _TARGETS.items():
        ratios = [cold[run["round"]] / run["warm"] for run in runs if run["variant"] == variant]
        median = statistics.median(ratios)
        outcome = f"{target}, {'met' if median >= target else '**missed**'}" if target else "none"
        rows.append([variant, f"{median:.1f} ({min(ratios):.1f} to {max(ratios):.1f})", outcome])
    figure = f"Times sooner: median and range of {len(cold)} rounds"
    return table([f"Restart at {depth} blocks", figure, "Target"], rows)
