"""`compile-cookbook run`: execute a recipe, and tell the terminal what it finds as it goes."""

import time
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ..core.formats.timings import FOLDER
from ..core.system.files import make_new_directory, write_new
from ..report import events, standing
from ..report.result import Result, Timing
from .execute import RESULT_FILES, execute
from .recipes import Recipe
from .status import Status, status_of_notebook

_HEARTBEAT = 15.0  # Seconds between progress lines when the output is a log, not a terminal.
_STYLES = {"use": "green", "works": "blue", "warning": "yellow", "fails": "red", "unknown": ""}


class _Follower:
    """Prints each result that appears in a directory."""

    def __init__(
        self, console: Console, directory: Path, copy_to: Path | None, *, in_full: bool
    ) -> None:
        # If this is False, a variant gets only a line or two instead of its whole report.
        self.in_full = in_full
        self.console, self.directory, self.copy_to = console, directory, copy_to
        self.results: dict[Path, Result] = {}
        self.timings: set[Path] = set()
        self.last_line = time.monotonic()

    def catch_up(self) -> None:
        """Print, and copy if asked to, the results and timings that are new since the last call."""
        new = set(self.directory.glob(RESULT_FILES)) - self.results.keys()
        for path in sorted(new, key=lambda path: path.stat().st_mtime):
            result = self.results[path] = Result.load(path)
            if self.copy_to:
                self.copy_to.mkdir(parents=True, exist_ok=True)
                write_new(self.copy_to / path.name, path.read_bytes())
            if result.recommended or self.in_full:
                heading, _, body = repr(result).partition("\n")
                self.say(heading, f"bold {_STYLES[standing.badge_of(result).kind]}")
                self.say(body)
            else:
                why = [] if result.verdict == "pass" else [result.reason]
                if result.verdict == "not_compiled":
                    why += events.as_text(result.ranks)
                why += [warning.message for warning in result.warnings]
                label = "not run" if result.verdict == "unsupported" else "a variant or trap"
                self.say("\n  ".join([f"{result.heading} ({label})", *why]))
        for path in set(self.directory.glob(f"{FOLDER}/*.json")) - self.timings:
            self.timings.add(path)
            self.say(repr(timing := Timing.load(path)))
            if self.copy_to:
                timing.save(self.copy_to)

    def say(self, line: str, style: str | None = None) -> None:
        self.console.print(line, style=style)
        self.last_line = time.monotonic()


def run_recipe(
    recipe: Recipe,
    parameters: Mapping[str, object],
    out: Path,
    console: Console,
) -> Status:
    """Execute a recipe in a new folder under `out`, and return its exit status."""
    settings = recipe.settings(parameters)
    directory = make_new_directory(out / recipe.name)
    follower = _Follower(console, directory, settings.results_dir, in_full=bool(settings.only))
    values = {name: recipe.parse(name, value) for name, value in parameters.items()}
    follower.say(f"== {recipe.name}: {recipe.title}", "bold")
    with console.status("starting") as spinner:

        def on_progress(line: str) -> None:
            follower.catch_up()
            spinner.update(Text(line))
            quiet_for = time.monotonic() - follower.last_line
            if line and not console.is_terminal and quiet_for > _HEARTBEAT:
                follower.say(f"... {line}")

        values["results_dir"] = str(directory)
        error = execute(recipe.path, directory / recipe.path.name, values, on_progress)
    follower.catch_up()

    results = list(follower.results.values())
    status, problem = status_of_notebook(results, error, cuda_required=settings.device == "cuda")
    if problem:
        follower.say(problem, "red")
    outcome = {Status.PASSED: "passed", Status.NOT_JUDGED: "could not be judged"}
    if not any(result.recommended for result in results):
        outcome[Status.PASSED] = "ran only a variant or trap, which does not set the exit status"
    follower.say(f"== {recipe.name} {outcome.get(status, 'failed')}. Results are in {directory}")
    return status
