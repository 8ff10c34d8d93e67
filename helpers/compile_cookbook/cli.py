"""The `compile-cookbook` command. It uses Click, since Typer cannot repeat a two-value option."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from .commands import check as check_command
from .commands import recipes
from .commands.status import Status, gravest
from .core import stacks
from .core.errors import UsageError
from .core.formats.advice import BUDGET, Candidate
from .core.formats.results import WarningKind
from .core.settings import writable_directory
from .core.system.text import printable
from .launch.machine import Machine, require_reachable
from .script import launching, request
from .script.earlier_result import EarlierResult
from .script.lines import request_for


def _console(*, stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        _console(stderr=True).print(printable(f"Error: {error}"))
        raise SystemExit(Status.USAGE) from None


def _interrupt(signum: int, frame: object) -> None:
    raise SystemExit(128 + signum)


_parameters = click.option(
    "-p",
    "--parameter",
    "pairs",
    nargs=2,
    multiple=True,
    metavar="KEY VALUE",
    help="Set a notebook parameter, such as world_size or backend. May be repeated.",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="compile-cookbook")
def main() -> None:
    """Where torch.compile goes in distributed training, proved by running it."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Keep ignoring a signal that the parent ignores, as nohup does for SIGHUP.
        if signum == signal.SIGINT or signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, _interrupt)


@main.command()
@_parameters
@click.option(
    "--out",
    metavar="DIR",
    default="cookbook-runs",
    show_default=True,
    help="Where to create a folder for the findings and each recipe's result and logs.",
)
def doctor(pairs: tuple[tuple[str, str], ...], out: str) -> None:
    """Examine this machine, and check the DDP, FSDP2 and tensor-parallel recipes on it.

    Exit status: 0 all is well, 1 a problem or a failed recipe, 2 wrong usage, 3 not judged.
    """
    with _usage_errors():
        recipes.find("ddp").settings(dict(pairs))
        directory = writable_directory("--out", out)
        from .commands.doctor.recipes import run_doctor

        raise SystemExit(run_doctor(dict(pairs), directory, _console()))


@main.command("list")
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
        if absence := stacks.framework_of(recipe.name).absence():
            here = f"does not run: {absence}"
        table.add_row(recipe.name, recipe.title, here)
    _console().print(table, soft_wrap=False)


@main.command()
@click.argument("directory", metavar="DIR")
def copy(directory: str) -> None:
    """Copy the notebooks and the example scripts into DIR, for Jupyter, papermill or nbval."""
    with _usage_errors():
        target = writable_directory("DIR", directory)
        recipes.copy_to(target)
    _console().print(printable(f"The notebooks and the examples are in {target}"))


@main.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@_parameters
@click.option(
    "--out",
    metavar="DIR",
    default="cookbook-runs",
    show_default=True,
    help="Where to create a folder for each recipe, with the executed notebook, results and logs.",
)
@click.option("--only", metavar="CHECK", help="Run one check of the page, by its name.")
def run(
    names: tuple[str, ...], pairs: tuple[tuple[str, str], ...], out: str, only: str | None
) -> None:
    """Execute recipes through papermill.

    NAME is one of those that `list` shows, or the path of a notebook of your own.

    Exit status: 0 all passed, 1 a check failed, 2 wrong usage, 3 something could not be judged.
    """
    parameters = dict(pairs) | ({} if only is None else {"only": only})
    with _usage_errors():
        chosen = [recipes.find(name) for name in names]
        all_settings = [recipe.settings(parameters) for recipe in chosen]
        directory: Path = writable_directory("--out", out)
        from .workloads import for_settings

        for settings in all_settings:
            for_settings(settings, Machine.detect().place(settings).device)
            require_reachable(settings.ray_address)
    from .commands.run import run_recipe

    statuses = [run_recipe(recipe, parameters, directory, _console()) for recipe in chosen]
    raise SystemExit(gravest(statuses))


@main.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--out", metavar="DIR", help="The sweep's folder.  [default: cookbook-runs/sweep-FILE]"
)
def sweep(file: Path, out: str | None) -> None:
    """Execute the grid of recipes and parameters in a YAML file.

    In FILE, `recipes` lists recipes or paths of notebooks, and `parameters` maps each name to a
    value or a list of values. After an interruption, the same command resumes.

    Exit status: 0 all passed, 1 a cell failed, 2 wrong usage, 3 something could not be judged.
    """
    from .commands.sweep import grid

    with _usage_errors():
        found = grid.read(file)
        directory = writable_directory("--out", out or f"cookbook-runs/sweep-{file.stem}")
        from .commands.sweep.run import run_sweep

        raise SystemExit(run_sweep(found, directory, _console()))


_FORM_OPTIONS = [
    click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for torchrun -m."),
    click.option(
        "--command",
        is_flag=True,
        help="The rest of the line is a command that starts its own ranks.",
    ),
]
_RUN_OPTIONS = [
    click.option("--device", metavar="cpu", help="Run a script that was written for CUDA on CPUs."),
    click.option(
        "--world-size",
        metavar="N",
        default=str(request.WORLD_SIZE),
        help="How many ranks to start, and how many GPUs --device cpu pretends to have.",
    ),
    click.option(
        "--steps",
        metavar="N",
        help=f"Stop after this many steps of each optimizer. By default {request.STEPS} are taken, "
        "and `check` then goes on past the end of an epoch.",
    ),
    click.option(
        "--timeout",
        metavar="S",
        default=f"{request.TIMEOUT:g}",
        help="Seconds for each run, start-up and compilation included.",
    ),
    click.option("--strict", is_flag=True, help="Exit with status 1 on any warning."),
    click.option(
        "--ignore",
        metavar="KIND",
        multiple=True,
        type=click.Choice([kind.value for kind in WarningKind]),
        help="Report this kind of warning, but let --strict pass. May be repeated.",
    ),
    click.option(
        "--allow-network",
        is_flag=True,
        help="Let the job send data over the network. It will do so in each run.",
    ),
    click.option(
        "--allow-writes",
        is_flag=True,
        help="Run the job even if its writes cannot be contained here. It may change your files.",
    ),
    click.option(
        "--out",
        metavar="DIR",
        help="Keep the JSON, an HTML report, every rank's log, and the compiled run's new files.",
    ),
    click.option("--json", "json_file", metavar="FILE", help="Write the result there as JSON."),
    click.option("--junit", metavar="FILE", help="Write the result there as JUnit XML."),
]
_SCRIPT_OPTIONS = [
    *_FORM_OPTIONS,
    *_RUN_OPTIONS,
    click.argument("script"),
    click.argument("args", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED),
]


def _takes_a_script(function: Any) -> click.Command:
    """Make `function` a command, with the options that `check` and `advise` share."""
    for option in reversed(_SCRIPT_OPTIONS):
        function = option(function)
    settings = {"allow_interspersed_args": False, "show_default": True}
    return main.command(context_settings=settings)(function)


def _run_script(
    run: Callable[..., Any], parameters: dict[str, Any], lines: Sequence[str] = ()
) -> None:
    """Validate the options, call `run`, print its report, and exit with the matching status."""
    json_file, junit, strict = (parameters.pop(name) for name in ("json_file", "junit", "strict"))
    ignored = parameters.pop("ignore")
    refused = {kind for kind in WarningKind if strict and kind not in ignored}
    with _usage_errors():
        asked = [request_for(line, **parameters) for line in lines]
        asked = asked or [request.ScriptRequest.of(**parameters)]
        for one in asked:
            json = check_command.target("--json", json_file, one.path)
            junit_xml = check_command.target("--junit", junit, one.path)
        launching.start_agents(asked[0])
        found = run(*asked)
    status = check_command.report(
        found, _console(), refused=refused, json=json, junit_xml=junit_xml
    )
    raise SystemExit(status)


@_takes_a_script
@click.option(
    "--quick",
    is_flag=True,
    help="Ask only whether compiled code ran, matches eager in the first steps, and keeps the "
    "replicas equal. Do not search for the cause of a failure.",
)
@click.option(
    "--resume",
    metavar='"ARGS"',
    help="The further arguments with which the script resumes from the checkpoint that it saved.",
)
@click.option(
    "--baseline",
    metavar="FILE",
    help="Exit with status 1 if the job has a graph break, a recompile or a warning that this "
    "earlier --json file lacks, or if less of it is compiled.",
)
def check(baseline: str | None, **parameters: Any) -> None:
    """Check an unmodified training script, module or command.

    SCRIPT runs as under torchrun, once with compilation off and once as written, with its epochs
    cut short. If the two differ, it runs a few more times to find out why.
    It changes none of your files, and uploads nothing. Downloads still work.

    Options go before SCRIPT. Everything after it is the script's own.

    Exit status: 0 passed, 1 failed, 2 wrong usage, 3 could not be judged.
    """
    outputs = parameters["json_file"], parameters["junit"]
    with _usage_errors():
        ignored = parameters["ignore"]
        earlier = None if baseline is None else EarlierResult.read(baseline, ignored, outputs)

    def run(asked: request.ScriptRequest) -> object:
        from .script.check import run_request

        return run_request(asked, baseline=earlier)

    _run_script(run, parameters)


def _with_run_options(function: Any) -> Any:
    for option in reversed(_RUN_OPTIONS):
        function = option(function)
    return function


@main.command(context_settings={"show_default": True})
@_with_run_options
@click.argument("lines", metavar='"LINE A" "LINE B"', nargs=2)
def compare(lines: tuple[str, str], **parameters: Any) -> None:
    """Say whether two launch lines train alike, whatever their ranks and their sharding.

    Give each line in quotes, as you would type it. A line that starts with a Python file runs as
    under torchrun. Four steps are compared by default: their losses, gradients and updates.
    It changes none of your files, and uploads nothing.

    Exit status: 0 they agree, 1 they differ or one fails, 2 wrong usage, 3 could not be judged.
    """

    def run(first: request.ScriptRequest, second: request.ScriptRequest) -> object:
        from .script.compare import compare_requests

        return compare_requests(first, second)

    _run_script(run, parameters, lines)


@_takes_a_script
@click.option("--backend", default="inductor", help="The torch.compile backend to try.")
@click.option(
    "--only",
    metavar="NAME",
    type=click.Choice([candidate.value for candidate in Candidate]),
    help=f"Try just this candidate, which is one of: {', '.join(Candidate)}.",
)
@click.option(
    "--budget",
    metavar="S",
    type=click.FloatRange(min=0, min_open=True),
    default=BUDGET,
    help="Seconds for all runs together. What does not fit is listed as not tried.",
)
@click.option(
    "--time-on-cpu",
    is_flag=True,
    help="With --device cpu, time the candidates too. The times say nothing about a GPU.",
)
def advise(only: str | None, budget: float, time_on_cpu: bool, **parameters: Any) -> None:
    """Find what makes a script's steps faster, and print it as a patch.

    SCRIPT need not call compile yet. Compile is tried in the places that suit the script, and then
    other changes that its runs point to. Each is applied to a copy, checked against eager, and
    timed. It changes none of your files, and uploads nothing.

    Options go before SCRIPT. Everything after it is the script's own.

    Exit status: 0 a candidate passed, whether or not it gains anything, 1 none did, 2 wrong usage,
    3 none could be judged.
    """

    def run(asked: request.ScriptRequest) -> object:
        from .advise.run import Options, advise

        return advise(asked, Options(Candidate(only) if only else None, budget, time_on_cpu))

    _run_script(run, parameters)
