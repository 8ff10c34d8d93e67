"""Starting one run of a script, a module or a command."""

import os
from collections.abc import Callable
from functools import partial

from ..launch.client import Launcher
from ..launch.protocol import Command, LaunchDirectory, Outcome
from ..sandbox.protection import Options, library_for
from .instructions import PARENT, RunInstructions
from .rank import run_on_rank
from .request import ScriptRequest, search_path


def sandbox_options(request: ScriptRequest) -> Options:
    is_command = request.form == "command"
    return Options(request.path, is_command, request.allow_writes, request.allow_network)


def launcher_for(request: ScriptRequest) -> Launcher:
    return Launcher(
        use_gpus=not request.emulates_cuda,  # The script picks its own device.
        two_hash_seeds="PYTHONHASHSEED" not in os.environ,
        preload=[f"{__package__}.{name}" for name in ("rank", "instruments", "attach.children")],
        library=library_for(sandbox_options(request)),
    )


def start_agents(request: ScriptRequest) -> None:
    """Call this before importing torch, so that the ranks' imports run at the same time."""
    if request.form != "command":
        launcher_for(request).start_agents(request.settings.world_size)


def _threads(world_size: int, cores: int) -> int:
    """Return how many threads each rank gets, by the same rule as torchrun."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return 1 if world_size > 1 else cores


def _command(instructions: RunInstructions) -> Command:
    """Return the command with the user's whole environment, including a scheduler's variables."""
    defaults = {"PYTHONHASHSEED": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    environment = (
        defaults
        | dict(os.environ)
        | instructions.variables(os.environ)
        | instructions.layer.variables()
    )
    environment |= {"PATH": search_path(), "PYTHONUNBUFFERED": "1"}
    if instructions.request.emulates_cuda:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    environment |= instructions.spec.variables
    environment.pop(PARENT, None)
    return Command(instructions.request.argv, os.getcwd(), environment)


def launch(
    instructions: RunInstructions,
    launcher: Launcher,
    *,
    cores: int,
    on_status: Callable[[str], None],
) -> Outcome:
    """Start the run that `instructions` describe, and wait for its outcome."""
    instructions.write()
    settings, directory = instructions.request.settings, LaunchDirectory(instructions.launch)
    if instructions.request.form == "command":
        return launcher.run_command(
            _command(instructions),
            directory,
            deadline=instructions.deadline,
            on_status=on_status,
            layer=instructions.layer,
        )
    assert instructions.spec.world_size is not None
    return launcher.run(
        partial(run_on_rank, instructions),
        instructions.spec.world_size,
        directory=directory,
        timeout=settings.timeout,
        threads=_threads(instructions.spec.world_size, cores),
        on_status=on_status,
        new_interpreters=instructions.spec.new_interpreters,
        layer=instructions.layer,
        peer_stacks=True,
    )
