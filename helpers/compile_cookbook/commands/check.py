"""`compile-cookbook check`: showing a result, and writing the files that were asked for."""

from pathlib import Path
from xml.etree import ElementTree

from rich.console import Console

from ..core.errors import UsageError
from ..core.files import write_atomic
from ..core.settings import writable_directory
from ..report import junit
from ..report.result import Result
from .status import Status, status_of


def target(option: str, given: str | None, script: Path) -> Path | None:
    if given is None:
        return None
    path = Path(given).expanduser().absolute()
    if path.is_dir():
        raise UsageError(f"{option} must be a file, but {path} is a directory.")
    # With its value left out, the option would take the script's name.
    if path.suffix in (".py", ".sh") or (path.exists() and path.samefile(script)):
        raise UsageError(f"{option} {given} names a script, which would be overwritten.")
    writable_directory(f"The folder of {option}", path.parent)
    return path


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_text(text, encoding="utf-8")
    else:
        write_atomic(path.resolve(), text.encode())


def _junit(result: Result, status: Status) -> str:
    """What could not be judged is an error, since a skipped test would leave the job green."""
    root = ElementTree.Element("testsuites")
    suite = junit.add_suite(root, "compile-cookbook check", result.seconds)
    mark = {Status.PASSED: None, Status.FAILED: "failure"}.get(status, "error")
    junit.add_case(suite, result.name, result.seconds, mark, repr(result))
    return junit.document(root)


def report(
    result: Result, console: Console, *, strict: bool, json: Path | None, junit_xml: Path | None
) -> Status:
    status = Status.FAILED if strict and result.warnings else status_of(result, cuda_required=False)
    heading, _, body = repr(result).partition("\n")
    colour = "red" if result.verdict != "pass" else "yellow" if result.warnings else "green"
    console.print(heading, style=f"bold {colour}")
    console.print(body)
    if json:
        _write(json, result.to_json())
    if junit_xml:
        _write(junit_xml, _junit(result, status))
    return status
