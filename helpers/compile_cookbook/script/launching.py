"""Starting one run of a script, a module or a command."""

import os
from collections.abc import Callable
from functools import partial

from ..launch.client import Launcher
from ..launch.protocol import Command, LaunchDirectory, Outcome
from .attach.plan import PARENT, Plan
from .rank import run_on_rank
from .request import search_path


def _threads(world_size: int, cores: int) -> int:
    """As under torchrun."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) else 1 if world_size > 1 else cores


def _command(plan: Plan) -> Command:
    """In the user's own environment, which a scheduler's variables are a part of."""
    defaults = {"PYTHONHASHSEED": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    environment = defaults | dict(os.environ) | plan.variables(os.environ) | plan.layer.variables()
    environment |= {"PATH": search_path(), "PYTHONUNBUFFERED": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if plan.request.rehearse else {}
    environment.pop(PARENT, None)
    return Command(plan.request.argv, os.getcwd(), environment)


def launch(
    plan: Plan, launcher: Launcher, *, cores: int, on_status: Callable[[str], None]
) -> Outcome:
    plan.write()
    settings, directory = plan.request.settings, LaunchDirectory(plan.launch)
    if plan.request.form == "command":
        return launcher.run_command(
            _command(plan), directory, deadline=plan.deadline, on_status=on_status, layer=plan.layer
        )
    return launcher.run(
        partial(run_on_rank, plan),
        settings.world_size,
        directory=directory,
        timeout=settings.timeout,
        threads=_threads(settings.world_size, cores),
        on_status=on_status,
        fixed_hashes="PYTHONHASHSEED" not in os.environ,
        layer=plan.layer,
        peer_stacks=True,
    )
