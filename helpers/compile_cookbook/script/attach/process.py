"""Finding out whether a process that has imported torch is a rank, and watching it if it is.

A rank is a process that joins a process group or steps an optimizer, and whose parent is no rank.
That leaves out launchers, data-loader workers and compile workers.
"""

import importlib
import multiprocessing
import os
import pickle
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ...core import patches
from ...core.recording import Event
from ...core.seeding import numpy_random_state
from ...core.seeds import seed_script
from ...instrument.changes.one_rank import OneRank
from ..instructions import PARENT, RunInstructions
from .children import around_process_group

_LAUNCHER = re.compile(
    r"(.*/)?(torchrun|accelerate|deepspeed|ds|ray)|torch\.distributed\.(run|launch)"
    r"|accelerate\.commands.*|deepspeed\.launcher.*"
)
_HELPER = re.compile(r".*/_inductor/.*|.*/ray/(dashboard|autoscaler|_private/(log_|runtime_env)).*")


def _program() -> str:
    """Return the script or the module that this interpreter was started with."""
    return next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")


def _spawn_index() -> int | None:
    """Return this process's index among the children that multiprocessing started, or None."""
    found = re.fullmatch(r"\w*Process-(\d+)", multiprocessing.current_process().name)
    return int(found[1]) - 1 if found else None


def _identity() -> str:
    """Return text that tells this process from its peers before it has a rank.

    The text is the same in every run, so that it can serve as a seed. It is empty if nothing tells
    the processes apart.
    """
    names = sorted(name for name in os.environ if re.search(r"(RANK|PROCID)$", name))
    marks = [os.environ[name] for name in names]
    if (index := _spawn_index()) is not None:
        marks.append(str(index))
    if not (marks or _is_rays_worker()):
        # The rank may be one of the small numbers on the command line, as in `--rank 1`.
        marks = re.findall(r"(?:^|[ =])(\d{1,3})(?= |$)", " ".join(sys.orig_argv))
    return " ".join(marks)


def _is_rays_worker() -> bool:
    return _program().endswith(("default_worker.py", "setup_worker.py"))


def _seed_process() -> Callable[[int], None]:
    """Seed the random generators, and return a function to call once the rank is known.

    If this process had no identity, all ranks have got the same seed. The function then reseeds
    each generator by rank, unless the script has seeded that generator itself in the meantime.
    """
    seed_script(identity := _identity())
    first_seed, numpy_state = torch.initial_seed(), numpy_random_state()
    python_state = random.getstate()

    def by_rank(rank: int) -> None:
        if rank and not identity and torch.initial_seed() == first_seed:
            torch.manual_seed(first_seed + rank)
        if rank and not identity and random.getstate() == python_state:
            random.seed(rank)
        if rank and not identity and numpy_random_state() == numpy_state:
            np.random.seed(rank)

    return by_rank


def _watch_as_candidate(instructions: RunInstructions) -> None:
    """Install the instruments in a process that may turn out to be a rank later."""
    from ...launch.in_rank.attached import Attachment
    from ...launch.protocol import LaunchDirectory
    from ..instruments import install_instruments

    attachment = Attachment(
        LaunchDirectory(instructions.launch), instructions.deadline, _is_rays_worker()
    )

    def join() -> bool:
        """Announce this process if it has turned out to be a rank, and return whether it is."""
        grouped = dist.is_initialized()
        if not attachment.is_rank and grouped and os.environ.get(PARENT) == "alone":
            instructions.end_run(Event.STARTS_RANKS)
        if not (attachment.is_rank or PARENT in os.environ) and (
            grouped or not instrumented.needs_process_group
        ):
            rank = dist.get_rank() if grouped else int(os.environ.get("RANK", _spawn_index() or 0))
            size = dist.get_world_size() if grouped else int(os.environ.get("WORLD_SIZE", 1))
            seed_by_rank(rank)
            attachment.become_rank(rank, size)
        if attachment.is_rank:
            os.environ[PARENT] = "grouped" if grouped else "alone"
        return attachment.is_rank

    instrumented, script_ended = install_instruments(instructions, is_rank=join)
    attachment.on_end.append(script_ended)
    around_process_group(lambda: None, join)
    layer = patches.Layer.ENVIRONMENT
    patches.wrap(multiprocessing.process.BaseProcess, "run", attachment.reporting, layer)

    @patches.around(importlib.import_module("torch.multiprocessing.spawn"), "_wrap", layer)
    def spawned(wrap: Any, function: Callable[..., Any], *rest: Any) -> None:
        """torch catches the function's errors itself, so they are reported before that."""
        wrap(attachment.reporting(function), *rest)

    seed_by_rank = _seed_process()


def attach(folder: Path) -> None:
    """Set up a process that has just imported torch, according to the instructions in `folder`."""
    instructions: RunInstructions = pickle.loads((folder / "instructions").read_bytes())
    parent, program = os.environ.get(PARENT), _program()
    if _HELPER.fullmatch(program):
        return
    is_launcher = bool(_LAUNCHER.fullmatch(program))
    if parent == "alone":
        if is_launcher:
            instructions.end_run(Event.STARTS_RANKS)
        around_process_group(lambda: instructions.end_run(Event.STARTS_RANKS), lambda: None)
    if is_launcher and (one_rank := instructions.spec.get(OneRank)):
        one_rank.apply_in_a_launcher()
    if not (parent or is_launcher):
        _watch_as_candidate(instructions)
    elif instructions.request.emulates_cuda:
        from ...instrument import cuda_emulation

        cuda_emulation.install(instructions.request.settings.world_size, compiles=False)
