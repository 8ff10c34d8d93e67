"""`check`, `compare` and `advise`: showing a result, and writing the files that were asked for."""

from collections.abc import Collection
from pathlib import Path
from xml.etree import ElementTree

from rich.console import Console

from ..core.errors import UsageError
from ..core.formats.results import WarningKind
from ..core.settings import writable_directory
from ..core.system.files import write_atomic
from ..report import checklist, junit
from ..report.advice import Advice
from ..report.result import Result
from .status import Status, gravest, status_of


def target(option: str, given: str | None, script: Path) -> Path | None:
    """Validate the output file that was given for `option`, and return its absolute path."""
    if given is None:
        return None
    path = Path(given).expanduser().absolute()
    if path.is_dir():
        raise UsageError(f"{option} must be a file, but {path} is a directory.")
    # If the user forgets the option's value, the script's name is taken as that value.
    if path.suffix in (".py", ".sh") or (path.exists() and path.samefile(script)):
        raise UsageError(f"{option} {given} names a script, which would be overwritten.")
    writable_directory(f"The folder of {option}", path.parent)
    return path


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():  # A device such as /dev/stdout cannot be replaced.
        path.write_text(text, encoding="utf-8")
    else:
        write_atomic(path.resolve(), text.encode())


def _junit(result: Result | Advice, status: Status, refused: Collection[WarningKind]) -> str:
    """The first case is the whole result, and each line of its checklist follows as a case.

    What could not be judged is an error, since a skipped test would leave the job green.
    """
    root = ElementTree.Element("testsuites")
    command = "advise" if isinstance(result, Advice) else result.recipe
    suite = junit.add_suite(root, f"compile-cookbook {command}", result.seconds)
    mark = {Status.PASSED: None, Status.FAILED: "failure"}.get(status, "error")
    junit.add_case(suite, result.name, result.seconds, mark, repr(result))
    marks = {"failed": "failure", "unknown": "error", "skipped": "skipped"}
    failing = (
        [w.message for w in result.warnings if w.kind in refused]
        if isinstance(result, Result)
        else []
    )
    for line in result.checklist if isinstance(result, Result) else []:
        name = f"{result.name}: {checklist.TITLES[line.question]}"
        text = f"{line.status}: {checklist.text_of(line)}"
        is_refused = line.status == "warning" and line.text.startswith(tuple(failing))
        junit.add_case(suite, name, 0.0, "failure" if is_refused else marks.get(line.status), text)
    return junit.document(root)


def _status(found: Result | Advice, refused: Collection[WarningKind]) -> tuple[Status, bool]:
    """Return the exit status, and whether there is a warning.

    For `advise`, one candidate that passes is enough.
    """
    if isinstance(found, Result):
        status = status_of(found, cuda_required=False)
        kinds: list[WarningKind | None] = [warning.kind for warning in found.warnings]
    elif found.best:
        # A row has only the messages. A warning about its timed run has no kind.
        known = {w.message: w.kind for result in found.results for w in result.warnings}
        status, kinds = Status.PASSED, [known.get(message) for message in found.best.warnings]
    else:
        unjudged = (row.verdict in ("inconclusive", "unsupported") for row in found.orders)
        rows = (Status.NOT_JUDGED if is_unjudged else Status.FAILED for is_unjudged in unjudged)
        status, kinds = gravest([Status.NOT_JUDGED, *rows]), []
    fails = any(kind in refused if kind else refused for kind in kinds)
    return Status.FAILED if fails else status, bool(kinds)


def report(
    result: Result | Advice,
    console: Console,
    *,
    refused: Collection[WarningKind],
    json: Path | None,
    junit_xml: Path | None,
) -> Status:
    """Print the report, write the files that were asked for, and return the exit status.

    A warning of one of the `refused` kinds makes the command fail.
    """
    status, warned = _status(result, refused)
    heading, _, body = repr(result).partition("\n")
    has_no_gain = isinstance(result, Advice) and result.finding != "faster"
    colour = "red" if status else "yellow" if warned or has_no_gain else "green"
    console.print(heading, style=f"bold {colour}")
    console.print(body)
    if json:
        _write(json, result.to_json())
    if junit_xml:
        _write(junit_xml, _junit(result, status, refused))
    return status
