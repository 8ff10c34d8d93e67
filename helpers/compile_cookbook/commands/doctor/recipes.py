"""Running the recommended recipes in this process, from the cells of their own pages."""

import ast
import linecache
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from ...core.errors import UsageError
from ...core.formats import serialize
from ...core.system.files import make_new_directory, write_atomic
from ...core.system.paths import portable
from ...launch.machine import Machine
from ...recipe.only import OnlyOneCheck
from ...report.result import Result
from .. import cells, recipes
from ..status import Status, gravest, status_of_notebook
from ..sweep import summary
from ..sweep.folder import Finished, Folder
from .machine import Finding, examine

PAGES = ("ddp", "fsdp2", "tensor_parallel")
_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def defaults(machine: Machine, findings: list[Finding]) -> dict[str, object]:
    """Choose the recipes' parameters for this machine.

    There are at most four ranks, because the model has four attention heads. A machine with one GPU
    gets one rank, and a machine with none gets two.
    """
    ranks = next((size for size in (4, 2, 1) if size <= machine.gpus), 2)
    chosen: dict[str, object] = {"world_size": ranks, "steps": 3, "timeout": 600}
    if any(found.topic == "C++ compiler" and found.state == "problem" for found in findings):
        chosen["backend"] = "aot_eager"
    return chosen


def _first_check(recipe: recipes.Recipe, parameters: Mapping[str, object]) -> None:
    """Execute a notebook's cells in this process, up to its first check."""
    page = cells.read(recipe.path)
    first = OnlyOneCheck(str(next(cells.checks(page))[0]))
    namespace: dict[str, object] = {"__name__": "__page__"}
    for index, cell in enumerate(page):
        name, text = f"<ipython-input-{recipe.name}-{index}>", cells.python(cell)
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        exec(compile(first.visit(ast.parse(text)), name, "exec"), namespace)
        if "parameters" in cell["metadata"].get("tags", []):
            namespace |= parameters


def _run(recipe: recipes.Recipe, parameters: dict[str, object], root: Path) -> Finished:
    directory, started, stopped_by = root / "cells" / recipe.name, time.monotonic(), None
    try:
        _first_check(recipe, {**parameters, "results_dir": directory})
    except Exception as error:
        stopped_by = error
    files = sorted(directory.glob("*.json"))
    status, problem = status_of_notebook(
        list(map(Result.load, files)), stopped_by, cuda_required=False
    )
    return Finished(
        recipe.name,
        recipe.name,
        parameters,
        status,
        portable(problem),
        seconds=round(time.monotonic() - started, 1),
        directory=f"cells/{recipe.name}",
        files=[path.name for path in files],
    )


def run_doctor(given: Mapping[str, object], out: Path, console: Console) -> Status:
    from ...workloads import resolve

    if "results_dir" in given:
        raise UsageError("doctor keeps its results in one folder. Name it with --out.")
    machine, chosen = Machine.detect(), [recipes.find(name) for name in PAGES]
    findings = examine(machine)
    asked = {**defaults(machine, findings), **given}
    settings = chosen[0].settings(asked)
    for found in findings:
        console.print(f"{found.state:<8}", style=_STYLES[found.state], end="")
        console.print(f"{found.topic}: {found.text}")
        if found.fix:
            console.print(f"{'':<8}Fix: {found.fix}")
    settings.updated({"tp_size": settings.world_size}).topology.require_fit(
        resolve(settings.model).heads
    )
    placed = machine.place(settings)
    parameters = {name: getattr(placed, name) for name in (*asked, "device", "dist_backend")}

    root, rows = make_new_directory(out / "doctor"), summary.Rows()
    write_atomic(
        root / "machine.json", serialize.dumps({"findings": list(map(asdict, findings))}).encode()
    )
    for recipe in chosen:
        console.print(f"\n== {recipe.name}: {recipe.title}", style="bold")
        finished = _run(recipe, parameters, root)
        rows.append((finished, finished.results(root)))
        Folder(root).store_listing([cell for cell, _ in rows])
        summary.write(rows, root)
        for line in [*map(repr, rows[-1][1]), *filter(None, [finished.problem])]:
            console.print(line)

    statuses = [Status(cell.status) for cell, _ in rows]
    status = gravest([*statuses, *(Status.FAILED for f in findings if f.state == "problem")])
    console.print(
        f"\n== {statuses.count(Status.PASSED)} of {len(statuses)} recipes passed on "
        f"{placed.world_size} × {placed.device} over {placed.dist_backend}, with {placed.backend}."
    )
    if problems := [found.topic for found in findings if found.state == "problem"]:
        console.print(f"To fix: {', '.join(problems)}.", style="bold red")
    if placed.world_size == 1:
        console.print("One rank exchanges nothing, so this does not test communication.")
    console.print(f"Results are in {root}")
    return status
