"""Noticing a script that was started as a rank, and then starts ranks of its own."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from ...core.recording import Event
from .plan import PARENT, Plan


def around_process_group(before: Callable[[], None], after: Callable[[], object]) -> None:
    original = dist.init_process_group

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        before()
        original(*args, **kwargs)
        after()

    for module in ("torch.distributed", "torch.distributed.distributed_c10d"):
        vars(sys.modules[module])["init_process_group"] = init_process_group
    vars(dist.device_mesh)["init_process_group"] = init_process_group


def starts_its_own_ranks(plan: Plan) -> NoReturn:
    plan.store.note(Event.STARTS_RANKS)
    (plan.launch / "stop").touch()
    os._exit(1)


def watch_children(plan: Plan) -> None:
    """In a rank that the check started as torchrun would. Its children may be the real ranks."""
    rank = os.getpid()
    os.environ |= plan.variables(os.environ) | {PARENT: "alone"}

    def before() -> None:
        if os.getpid() != rank and os.environ[PARENT] == "alone":
            starts_its_own_ranks(plan)

    around_process_group(before, lambda: os.environ.update({PARENT: "grouped"}))
