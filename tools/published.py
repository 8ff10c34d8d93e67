"""The sweeps in results/sweeps/: one file each, with the part of every result that tables need."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compile_cookbook import Result, UsageError
from compile_cookbook.commands.sweep.folder import Folder
from compile_cookbook.core import migrations
from compile_cookbook.core.files import write_atomic
from compile_cookbook.core.serialize import adapter
from compile_cookbook.report.result import Timing

SWEEPS = Path(__file__).parents[1] / "results" / "sweeps"
_KEPT = (
    *("name", "recipe", "recommended", "verdict", "reason", "world_size", "backend"),
    *("optimize_ddp", "device", "dist_backend", "model", "precision", "steps", "batch_size"),
    *("hardware", "versions", "compiled_graphs", "notes", "note_kinds"),
)


def _digest(result: Result) -> dict[str, Any]:
    first = result.ranks[:1]
    return {
        **{name: getattr(result, name) for name in _KEPT},
        "pieces": max((len(split) for facts in first for split in facts.splits), default=0),
        "breaks": max((len(facts.breaks) for facts in first), default=0),
        "compiled_share": next((round(facts.compiled_share, 2) for facts in first), 0.0),
        "checkpoint": next((facts.checkpoint for facts in first), ""),
        "checkpoint_loads": next((facts.checkpoint_loads for facts in first), None),
    }


def _untraced(timing: Timing) -> object:
    for on_link in (on_link for variant in timing.variants for on_link in variant.links):
        on_link.trace = []
    return adapter(Timing).dump_python(timing)


def store(name: str, folder: Path, directory: Path = SWEEPS) -> Path:
    """A result to a line, so that a diff shows which ones changed."""
    cells = Folder(folder).listing()
    results = [_digest(result) for cell in cells for result in cell.results(folder)]
    if not results:
        raise UsageError(f"{folder} holds no result, so there is nothing to publish.")
    problems = {cell.label: cell.problem for cell in cells if cell.problem}
    lines = ",\n".join(json.dumps(result) for result in results)
    timings = [_untraced(timing) for cell in cells for timing in cell.timings(folder)]
    head = f'"schema": 1, "problems": {json.dumps(problems)}, "timings": {json.dumps(timings)}'
    text = f'{{{head}, "results": [\n{lines}\n]}}\n'
    directory.mkdir(parents=True, exist_ok=True)
    write_atomic(path := directory / f"{name}.json", text.encode())
    return path


@dataclass(frozen=True)
class Sweep:
    results: list[dict[str, Any]]
    problems: dict[str, str]  # By cell: what stopped its notebook early.
    timings: list[Timing] = field(default_factory=list)

    def find(self, **wanted: object) -> dict[str, Any] | None:
        found = (r for r in self.results if all(r[name] == v for name, v in wanted.items()))
        return next(found, None)


def _upgraded(digest: dict[str, Any]) -> dict[str, Any]:
    """A sweep that the first release published has sentences and no kinds."""
    return {
        "note_kinds": migrations.note_kinds(digest["notes"]),
        "checkpoint_loads": migrations.checkpoint_loads(digest["checkpoint"]),
        **digest,
    }


def load(*names: str, directory: Path = SWEEPS) -> Sweep:
    """The named sweeps as one. A sweep that has not been published adds nothing."""
    paths = [path for name in names if (path := directory / f"{name}.json").exists()]
    files = [json.loads(path.read_bytes()) for path in paths]
    return Sweep(
        [_upgraded(result) for file in files for result in file["results"]],
        {label: problem for file in files for label, problem in file["problems"].items()},
        [
            adapter(Timing).validate_python(timing)
            for file in files
            for timing in file.get("timings", [])
        ],
    )
