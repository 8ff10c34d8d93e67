"""A rank of a script's run."""

import random
import sys
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F

from .. import torch_private
from ..launch.task import INTERPRETER_PATH
from ..launch.worker import own_rank
from ..observe.store import Run
from ..seeding import seed_all
from . import file_stores, rounding
from .graphs import TrainingGraphs
from .models import Models
from .request import ScriptRequest
from .steps import StepWatcher


@dataclass(frozen=True)
class Way:
    """How one run differs from a plain launch."""

    run: Run
    compiled: bool = False
    follow: Run | None = None
    jostle: int = 0  # The sign of the rounding noise that is added, if any is.
    dropout: bool = True


def _seed(rank: int) -> None:
    """Alike in every run, and different on every rank, as processes that seed nothing are."""
    seed_all("script", rank)
    torch.manual_seed(torch.initial_seed())  # Also for a GPU that is initialised later.
    # Where a NumPy generator that is given no seed gets one.
    vars(np.random.bit_generator)["randbits"] = random.Random(rank).getrandbits


def _no_dropout(input: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    return input


def _execute(request: ScriptRequest) -> None:
    """As `python train.py` would. runpy cannot: it sets argv[0] and `__file__` to one value."""
    sys.argv = list(request.argv)
    sys.path[:] = [str(request.path.resolve().parent), *INTERPRETER_PATH]
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(request.path)
    try:
        code = compile(request.path.read_bytes(), request.path, "exec", dont_inherit=True)
        exec(code, vars(module))
    except SystemExit as ending:
        if ending.code:
            raise


def run_on_rank(request: ScriptRequest, way: Way) -> None:
    rank = own_rank()
    torch_private.configure_compiler(optimize_ddp=None, fallback_random=True)
    if not way.compiled:
        torch.compiler.set_stance("force_eager")
    if way.jostle:
        rounding.jostle(way.jostle)
    if not way.dropout:
        names = ("dropout", "dropout1d", "dropout2d", "dropout3d")
        vars(F).update(dict.fromkeys(names, _no_dropout))
    file_stores.note(way.run)
    models = Models()
    graphs = TrainingGraphs(models, way.run)
    StepWatcher(rank, request.settings.steps, way.run, way.follow, models, graphs).install()
    _seed(rank)
    _execute(request)
