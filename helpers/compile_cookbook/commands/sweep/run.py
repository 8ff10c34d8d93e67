"""Running the cells of a grid that have not finished yet."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ...core.errors import UsageError
from ...core.system.files import write_new
from ...core.system.paths import portable
from ...launch.machine import Machine
from ...report.result import Result
from ..execute import RESULT_FILES, execute
from ..status import Status, gravest, status_of_notebook
from . import summary
from .folder import Finished, Folder, fingerprint
from .grid import Cell

_HEARTBEAT = 30.0  # Seconds between progress lines when the output is a log, not a terminal.


class _OutOfTime(Exception):
    pass


def _execute(cell: Cell, directory: Path, on_progress: Callable[[str], None]) -> Finished:
    started, timed_out = time.monotonic(), False

    def watch(line: str) -> None:
        on_progress(line)
        if time.monotonic() - started > cell.time_limit:
            raise _OutOfTime(line)

    parameters = {**cell.parameters, "results_dir": str(directory)}
    notebook, output = cell.recipe.path, directory / cell.recipe.path.name
    try:
        error = execute(notebook, output, parameters, watch, keep_going=cell.keep_going)
    except _OutOfTime as reached:
        error, timed_out = reached, True
    paths = sorted(directory.glob(RESULT_FILES), key=lambda path: path.stat().st_mtime_ns)
    status, problem = status_of_notebook(
        list(map(Result.load, paths)), error, cuda_required=cell.settings.device == "cuda"
    )
    if timed_out:
        problem = f"The cell ran past its time_limit of {cell.time_limit:g} s"
        problem += f", at {error}." if str(error) else "."
    finished = Finished(
        cell.label,
        cell.recipe.name,
        cell.parameters,
        status,
        portable(problem),
        timed_out_after=cell.time_limit if timed_out else None,
        seconds=round(time.monotonic() - started, 1),
        directory=f"{directory.parent.name}/{directory.name}",
        files=[path.name for path in paths],
    )
    if copy_to := cell.settings.results_dir:
        copy_to.mkdir(parents=True, exist_ok=True)
        for path in paths:
            write_new(copy_to / path.name, path.read_bytes())
        for timing in finished.timings(directory.parents[1]):
            timing.save(copy_to)
    return finished


def _finish(
    cell: Cell, folder: Folder, on_progress: Callable[[str], None]
) -> tuple[Finished, bool]:
    """Run a cell unless an earlier run finished it.

    Return how the cell ended, and whether that outcome came from an earlier run.
    """
    try:
        key = fingerprint(cell, Machine.detect().place(cell.settings))
    # This outcome is not stored, because another machine may be able to run the cell.
    except UsageError as error:
        named = cell.label, cell.recipe.name, cell.parameters
        return Finished(*named, Status.NOT_JUDGED, f"It cannot run here: {error}"), False
    known = folder.find(key)
    if known and cell.time_limit <= (known.timed_out_after or cell.time_limit):
        return replace(known, label=cell.label, parameters=cell.parameters), True
    finished = _execute(cell, folder.new_directory(cell, key), on_progress)
    folder.store(key, finished)
    return finished, False


def run_sweep(cells: list[Cell], root: Path, console: Console) -> Status:
    folder, rows = Folder(root), summary.Rows()
    place, last_line = "", time.monotonic()

    def say(line: str) -> None:
        nonlocal last_line
        console.print(f"{place}: {line}")
        last_line = time.monotonic()

    def on_progress(line: str) -> None:
        spinner.update(Text(f"{place}: {line}"))
        if line and not console.is_terminal and time.monotonic() - last_line > _HEARTBEAT:
            say(line)

    def write_summaries() -> None:
        folder.store_listing([finished for finished, _ in rows])
        summary.write(rows, root)

    with folder.locked(), console.status("starting") as spinner:
        try:
            for number, cell in enumerate(cells, start=1):
                place = f"[{number}/{len(cells)}] {cell.label}"
                finished, known = _finish(cell, folder, on_progress)
                rows.append((finished, finished.results(root)))
                say(f"{finished.outcome}{', from an earlier run' if known else ''}")
                if finished.directory and not known:
                    write_summaries()
        except (SystemExit, KeyboardInterrupt):
            say("interrupted. The same command resumes here.")
            raise
        finally:
            write_summaries()
    console.print(summary.table(rows), soft_wrap=False)
    console.print(f"Results, summary.csv and junit.xml are in {root}")
    statuses = (Status(finished.status) for finished, _ in rows)
    return gravest(Status.FAILED if status == Status.USAGE else status for status in statuses)
