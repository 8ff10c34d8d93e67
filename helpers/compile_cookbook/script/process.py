"""A process under a check has imported torch: find out whether it is a rank, and watch it if so.

A rank is a process that joins a process group or steps an optimizer, and whose parent is no rank.
That leaves out launchers, data-loader workers and compile workers.
"""

import functools
import importlib
import multiprocessing
import os
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .attach.children import around_process_group, starts_its_own_ranks
from .attach.plan import PARENT, Plan
from .files import patches

_LAUNCHER = re.compile(
    r"(.*/)?(torchrun|accelerate|deepspeed|ds|ray)|torch\.distributed\.(run|launch)"
    r"|accelerate\.commands.*|deepspeed\.launcher.*"
)
_HELPER = re.compile(r".*/_inductor/.*|.*/ray/(dashboard|autoscaler|_private/(log_|runtime_env)).*")


def _program() -> str:
    return next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")


def _spawn_index() -> int | None:
    """Of a process that multiprocessing has spawned. A forked one inherits its parent's seed."""
    found = re.fullmatch(r"\w*Process-(\d+)", multiprocessing.current_process().name)
    return int(found[1]) - 1 if found else None


def _watch_as_candidate(plan: Plan) -> None:
    from ..launch.attached import Attachment
    from ..launch.protocol import LaunchDirectory
    from .rank import install_observer, seed

    attachment = Attachment(LaunchDirectory(plan.launch), plan.deadline)
    given = os.environ.get("RANK", os.environ.get("LOCAL_RANK", _spawn_index()))

    def join() -> None:
        if attachment.is_rank or PARENT in os.environ:
            return
        rank = int(os.environ.get("RANK", _spawn_index() or 0))
        size = int(os.environ.get("WORLD_SIZE", 1))
        if dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
        if given is None and rank and torch.initial_seed() == own_seed and not _spawn_index():
            seed(rank)  # As in Ray's workers, where nothing told them apart until now.
        os.environ[PARENT] = "grouped"
        attachment.become_rank(rank, size)

    stopper = install_observer(plan, before_step=join)
    attachment.on_end.append(stopper.script_ended)
    around_process_group(lambda: None, join)
    process: Any = multiprocessing.process.BaseProcess
    process.run = attachment.reporting(process.run)
    spawn: Any = importlib.import_module("torch.multiprocessing.spawn")
    wrap = spawn._wrap  # It catches the function's errors itself.
    spawn._wrap = functools.wraps(wrap)(lambda fn, *rest: wrap(attachment.reporting(fn), *rest))
    seed(int(given or 0))
    own_seed = torch.initial_seed()


def attach(folder: Path) -> None:
    plan: Plan = pickle.loads((folder / "plan").read_bytes())
    patches.install_for_torch()
    parent, program = os.environ.get(PARENT), _program()
    if _HELPER.fullmatch(program):
        return
    is_launcher = bool(_LAUNCHER.fullmatch(program))
    if parent == "alone":
        if is_launcher:
            starts_its_own_ranks(plan)
        around_process_group(lambda: starts_its_own_ranks(plan), lambda: None)
    if not (parent or is_launcher):
        _watch_as_candidate(plan)
    elif plan.request.rehearse:
        from . import rehearsal

        rehearsal.install(plan.request.settings.world_size, compiles=False)
