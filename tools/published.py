"""The sweeps in results/sweeps/: one file each, with the part of every result that tables need."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compile_cookbook import Result, UsageError
from compile_cookbook.commands.sweep.folder import Folder
from compile_cookbook.core.formats import migrations
from compile_cookbook.core.formats.results import WarningKind
from compile_cookbook.core.formats.serialize import adapter
from compile_cookbook.core.system.files import write_atomic
from compile_cookbook.report import standing
from compile_cookbook.report.result import Timing

SWEEPS = Path(__file__).parents[1] / "results" / "sweeps"
Digest = dict[str, Any]
_DIVIDING_PAGES = ("tensor_parallel", "ddp_tp", "fsdp_tp", "pipeline", "megatron")
_KEPT = (
    *("name", "recipe", "recommended", "verdict", "reason", "world_size", "backend"),
    *(
        "optimize_ddp",
        "device",
        "dist_backend",
        "mode",
        "model",
        "precision",
        "steps",
        "batch_size",
    ),
    *("hardware", "versions", "compiled_graphs", "notes", "note_kinds"),
)


def _digest(result: Result) -> dict[str, Any]:
    first = result.ranks[:1]
    return {
        **{name: getattr(result, name) for name in _KEPT},
        "pieces": max((len(split) for facts in first for split in facts.splits), default=0),
        "breaks": max((len(facts.breaks) for facts in first), default=0),
        "compiled_share": next((round(facts.compiled_share, 2) for facts in first), 0.0),
        "held_share": round(result.held_share, 2),
        "checkpoint": next((facts.checkpoint for facts in first), ""),
        "checkpoint_loads": next((facts.checkpoint_loads for facts in first), None),
        "warnings": standing.warning_kinds(result),
        "cost": standing.cost(result),
    }


def _untraced(timing: Timing) -> object:
    for on_link in (on_link for variant in timing.variants for on_link in variant.links):
        on_link.trace = []
    return adapter(Timing).dump_python(timing)


def _write(
    path: Path, results: list[dict[str, Any]], problems: dict[str, str], timings: list[Timing]
) -> Path:
    """A result to a line, so that a diff shows which ones changed."""
    lines = ",\n".join(json.dumps(result) for result in results)
    untraced = json.dumps(list(map(_untraced, timings)))
    head = f'"schema": 1, "problems": {json.dumps(problems)}, "timings": {untraced}'
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, f'{{{head}, "results": [\n{lines}\n]}}\n'.encode())
    return path


def store(name: str, folder: Path, directory: Path = SWEEPS) -> Path:
    cells = Folder(folder).listing()
    results = [_digest(result) for cell in cells for result in cell.results(folder)]
    if not results:
        raise UsageError(f"{folder} holds no result, so there is nothing to publish.")
    problems = {cell.label: cell.problem for cell in cells if cell.problem}
    timings = [timing for cell in cells for timing in cell.timings(folder)]
    if name.startswith(("torch-", "recipes")):  # These keep the pages that this sweep did not run.
        earlier, ran = load(name, directory=directory), {cell.recipe for cell in cells}
        results = [result for result in earlier.results if result["recipe"] not in ran] + results
        problems |= {k: v for k, v in earlier.problems.items() if k.split()[0] not in ran}
        timings = []
    return _write(directory / f"{name}.json", results, problems, timings)


def store_page(name: str, recipe: str, results: list[Result], directory: Path = SWEEPS) -> None:
    """Replace one page's results in a published sweep, and keep the others."""
    sweep = load(name, directory=directory)
    kept = [result for result in sweep.results if result["recipe"] != recipe]
    merged = sorted(kept + list(map(_digest, results)), key=lambda result: result["recipe"])
    _write(directory / f"{name}.json", merged, sweep.problems, sweep.timings)


@dataclass(frozen=True)
class Sweep:
    results: list[dict[str, Any]]
    problems: dict[str, str]  # By cell: what stopped its notebook early.
    timings: list[Timing] = field(default_factory=list)

    def find(self, **wanted: object) -> dict[str, Any] | None:
        found = (r for r in self.results if all(r[name] == v for name, v in wanted.items()))
        return next(found, None)


def _upgraded(digest: dict[str, Any]) -> dict[str, Any]:
    """A sweep that an earlier release published has sentences, and no kinds or warnings."""
    loads = digest.get("checkpoint_loads", migrations.checkpoint_loads(digest["checkpoint"]))
    warnings = [WarningKind.CHECKPOINT_DOES_NOT_LOAD] if loads is False else []
    is_divided = digest["recipe"] in _DIVIDING_PAGES and digest["world_size"] > 1
    if is_divided and digest.get("held_share") == 1:
        warnings.append(WarningKind.NOTHING_SHARDED)
    return {
        "cost": "",
        "warnings": warnings,
        "mode": "default",
        "note_kinds": migrations.note_kinds(digest["notes"]),
        "checkpoint_loads": loads,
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


def on_gpus(directory: Path = SWEEPS) -> Sweep:
    sweep = load("gpu", "doctor", directory=directory)
    ran = [r for r in sweep.results if r["device"] == "cuda" and r["verdict"] != "unsupported"]
    return Sweep(ran, sweep.problems)


def releases(directory: Path = SWEEPS) -> dict[str, Sweep]:
    """The version matrix, by torch release, oldest first."""
    found = [path.stem.removeprefix("torch-") for path in directory.glob("torch-*.json")]
    found.sort(key=lambda release: [int(number) for number in re.findall(r"\d+", release)])
    return {release: load(f"torch-{release}", directory=directory) for release in found}
