"""Noticing a script that was started as a rank, and then starts ranks of its own."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...core import patches
from ...core.recording import Event
from ..instructions import PARENT, RunInstructions


def around_process_group(before: Callable[[], None], after: Callable[[], object]) -> None:
    """Call `before` and `after` around every call of `init_process_group`."""
    aliases = dist.distributed_c10d, dist.device_mesh

    @patches.around(dist, "init_process_group", patches.Layer.OBSERVER, aliases)
    def init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before()
        original(*args, **kwargs)
        after()


def watch_children(instructions: RunInstructions) -> None:
    """End the run if a forked child creates a process group while this rank has none.

    The check started this process as torchrun would, but in that case the script starts its own
    ranks, and it must be run as a command instead.
    """
    rank_pid = os.getpid()

    def before() -> None:
        if os.getpid() != rank_pid and os.environ[PARENT] == "alone":
            instructions.end_run(Event.STARTS_RANKS)

    around_process_group(before, lambda: os.environ.update({PARENT: "grouped"}))
