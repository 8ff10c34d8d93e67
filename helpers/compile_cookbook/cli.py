"""The `compile-cookbook` command."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from . import recipes
from .errors import UsageError
from .machine import Machine
from .settings import writable_directory
from .status import Status, gravest

app = typer.Typer(
    help="Where torch.compile goes in distributed training, proved by running it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _console(*, stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        _console(stderr=True).print(f"Error: {error}")
        raise typer.Exit(Status.USAGE) from None


@app.command("list")
def list_recipes() -> None:
    """Name the recipes, and say which can run on this machine."""
    machine, table = Machine.detect(), Table("Recipe", "About", "On this machine", box=None)
    table.columns[0].no_wrap = True
    for recipe in recipes.all_recipes().values():
        try:
            placed = machine.place(recipe.settings({}))
            here = f"runs: {placed.world_size} × {placed.device}, {placed.dist_backend}"
        except UsageError as error:
            here = f"does not run: {error}"
        table.add_row(recipe.name, recipe.title, here)
    _console().print(table)


@app.command()
def run(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Recipes, as in `list`.")],
    parameters: Annotated[
        list[str] | None,
        typer.Option("-p", "--parameter", metavar="KEY VALUE", help="A notebook parameter."),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Gets a new folder for each recipe.")
    ] = Path("cookbook-runs"),
) -> None:
    """Execute recipes through papermill.

    Exit status: 0 all passed, 1 a check failed, 2 wrong usage, 3 something could not be judged.
    """
    with _usage_errors():
        values: dict[str, str] = dict(parameters or [])  # type: ignore[arg-type]
        chosen = [recipes.find(name) for name in names]
        all_settings = [recipe.settings(values) for recipe in chosen]
        out = writable_directory("--out", out)
        from .workloads import resolve

        for settings in all_settings:
            Machine.detect().place(settings)
            resolve(settings.model)
    from .run import run_recipe

    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signum == signal.SIGINT or signal.getsignal(signum) != signal.SIG_IGN:  # nohup
            signal.signal(signum, _interrupt)
    raise typer.Exit(gravest([run_recipe(recipe, values, out, _console()) for recipe in chosen]))


def _interrupt(signum: int, frame: object) -> None:
    raise SystemExit(128 + signum)


def main() -> None:
    command = typer.main.get_command(app)
    # Typer cannot declare an option that both repeats and takes two values.
    for parameter in command.commands["run"].params:  # type: ignore[attr-defined]
        if parameter.name == "parameters":
            parameter.nargs = 2
    command()
