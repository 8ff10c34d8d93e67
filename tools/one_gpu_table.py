"""The results of scripts/one-gpu: storing them in results/sweeps/, and their table."""

import json
from dataclasses import dataclass
from pathlib import Path

from compile_cookbook import UsageError
from compile_cookbook.core.system.files import write_atomic
from markup import badge, table, text
from published import SWEEPS

SUMMARY = "one-gpu.json"


@dataclass(frozen=True)
class Row:
    command: str
    kind: str  # These two are the colour and the words of the badge.
    words: str
    device: str = ""  # The last three are empty if the command gave no result.
    hardware: str = ""
    torch: str = ""


def _rows(path: Path) -> list[Row]:
    return [Row(**row) for row in json.loads(path.read_bytes())] if path.exists() else []


def store(folder: Path, directory: Path = SWEEPS) -> Path:
    if not any(row.device == "cuda" for row in _rows(folder / SUMMARY)):
        raise UsageError(f"{folder} holds no result from a GPU, so there is nothing to publish.")
    write_atomic(directory / SUMMARY, (folder / SUMMARY).read_bytes())
    return directory / SUMMARY


def one_gpu(directory: Path) -> str:
    rows = _rows(directory / SUMMARY)
    if not (first := next((row for row in rows if row.device == "cuda"), None)):
        return "**This grid has not been run on a GPU.** Its time limit has been tested on CPUs."
    cells = (
        [
            f"<code>{text(row.command)}</code>",
            badge("unknown", f"{row.words}, but not on a GPU")
            if row.device not in ("cuda", "")
            else badge(row.kind, row.words),
        ]
        for row in rows
    )
    machine = f"{text(first.hardware)}, torch {text(first.torch)}"
    return f"These results come from {machine}.\n\n{table(['Command', 'Result'], cells)}"
