"""The table of what `advise` gained on public programs, from benchmarks/advice/run.py."""

import json
from pathlib import Path
from typing import Any

from markup import table, text

_TITLES = {
    "mingpt": "minGPT-ddp",
    "litgpt": "litgpt's fine-tuning",
    "torchvision": "torchvision's classification",
    "diffusers": "diffusers' unconditional training",
    "nanogpt": "nanoGPT",
    "llama2c": "llama2.c",
    "llama": "Our own Llama",
}


def _spread(quartiles: list[float]) -> str:
    low, median, high = quartiles
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def _cells(name: str, found: dict[str, Any]) -> list[str]:
    link = f"https://github.com/{found['repository']}/tree/{found['commit']}"
    title = f"[{_TITLES[name]}]({link})" if found["repository"] else _TITLES[name]
    title += ", CUDA emulated" if found["emulated"] else ""
    kept = text("; ".join(found["kept"]))
    return [title, _spread(found["measured"]), f"{found['predicted']:.2f}", found["finding"], kept]


def public_programs(directory: Path) -> str:
    measured = json.loads((directory.parent / "benchmarks/advice.json").read_bytes())
    programs = measured["programs"]
    header = [
        "Program",
        "Speed that we measured",
        "Speed that advise predicted",
        "Finding",
        "What the patch has",
    ]
    rows = (_cells(name, programs[name]) for name in _TITLES if name in programs)
    return (
        f"{table(header, rows)}\n\n"
        f"These ran on {measured['hardware']}, with torch {measured['versions']['torch']}. Our "
        f"patched Llama has {_spread(programs['llama']['over_by_hand'])} times the speed of "
        f"[the one that we tuned by hand](speed.md)."
    )
