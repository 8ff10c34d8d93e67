"""A sweep's summary: a table, CSV and JUnit XML."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from rich.table import Table

from ...core.formats.results import Note
from ...core.system.files import write_atomic
from ...report import checklist, standing
from ...report.junit import add_case, add_suite, document
from ...report.result import Result
from ..status import Status, status_of
from .folder import Finished

Rows = list[tuple[Finished, list[Result]]]


def _status(cell: Finished, result: Result) -> Status:
    return status_of(result, cuda_required=cell.parameters.get("device") == "cuda")


def _emulation(result: Result) -> list[str]:
    return ["CUDA was emulated on the CPU."] if Note.CUDA_EMULATED in result.note_kinds else []


def why(cell: Finished, results: list[Result]) -> str:
    """Say why a cell did not pass. Return an empty string if it passed."""
    failing = (f"{result}. {result.reason}" for result in results if _status(cell, result))
    return cell.problem or next(failing, "")


def table(rows: Rows) -> Table:
    drawn = Table("Cell", "Outcome", "Checks", "Seconds", "Why", box=None)
    for column in drawn.columns:
        column.overflow = "fold"
    for cell, results in rows:
        warned = sum(bool(standing.warning_kinds(result)) for result in results)
        checks = f"{len(results)}, {warned} with a warning" if warned else str(len(results))
        if emulated := sum(bool(_emulation(result)) for result in results):
            checks += f", {emulated} with CUDA emulated"
        drawn.add_row(cell.label, cell.outcome, checks, f"{cell.seconds:.0f}", why(cell, results))
    return drawn


def _escape_formula(value: object) -> object:
    """Put a quote before text that a spreadsheet would otherwise run as a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def _lines(rows: Rows, names: list[str]) -> Iterator[list[object]]:
    yield ["recipe", *names, "outcome", "check", "recommended", "verdict", "reason", "seconds"]
    for cell, results in rows:
        start = [cell.recipe, *(cell.parameters.get(name, "") for name in names), cell.outcome]
        for one in results:
            warnings = (f"Warning: {found.message}" for found in one.warnings)
            reason = " ".join([*warnings, *_emulation(one), one.reason])
            yield [*start, one.name, one.recommended, one.verdict, reason, one.seconds]
        if cell.problem:
            yield [*start, "", "", "", cell.problem, cell.seconds]


def to_csv(rows: Rows) -> str:
    names = list(dict.fromkeys(name for cell, _ in rows for name in cell.parameters))
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_formula, line) for line in _lines(rows, names))
    return text.getvalue()


def to_junit(rows: Rows) -> str:
    """Write a test suite for each cell.

    A variant that is meant to go wrong is not a failure, and a check that could not be judged is
    marked as skipped.
    """
    root = ElementTree.Element("testsuites")
    for cell, results in rows:
        suite = add_suite(root, cell.label, cell.seconds)
        for result in results:
            status = _status(cell, result)
            skipped = status == Status.NOT_JUDGED or result.verdict == "unsupported"
            mark = "failure" if status == Status.FAILED else "skipped" if skipped else None
            lines = [f"{result.verdict}: {result.reason}", *checklist.as_text(result.checklist)]
            lines += _emulation(result)
            add_case(suite, result.name, result.seconds, mark, "\n".join(lines))
        if cell.problem:
            mark = "skipped" if cell.status == Status.NOT_JUDGED else "error"
            add_case(suite, "notebook", cell.seconds, mark, cell.problem)
    return document(root)


def write(rows: Rows, root: Path) -> None:
    write_atomic(root / "summary.csv", to_csv(rows).encode(errors="replace"))
    write_atomic(root / "junit.xml", to_junit(rows).encode())
