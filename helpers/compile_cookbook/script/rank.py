"""A rank of a script's run: what is changed in it from outside, and the script itself."""

import random

import numpy as np
import torch
import torch.nn.functional as F

from ..core import torch_private
from ..core.recording import RunSpec
from ..core.seeding import seed_all
from ..core.store import Store
from ..launch.as_main import run_as_main
from ..launch.rank import finish
from ..launch.worker import own_rank
from ..observe.hooks import OptimizerHooks
from ..observe.recorder import Recorder
from ..reference import rounding
from . import file_stores
from .request import ScriptRequest


def _seed(rank: int) -> None:
    """Alike in every run, and different on every rank, as processes that seed nothing are."""
    seed_all("script", rank)
    torch.manual_seed(torch.initial_seed())  # Also for a GPU that is initialised later.
    # Where a NumPy generator that is given no seed gets one.
    vars(np.random.bit_generator)["randbits"] = random.Random(rank).getrandbits


def _no_dropout(input: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    return input


def run_on_rank(request: ScriptRequest, spec: RunSpec, store: Store) -> None:
    def after_step(hooks: OptimizerHooks) -> None:
        if hooks.has_seen(request.settings.steps):
            finish()

    torch_private.configure_compiler(optimize_ddp=None, fallback_random=True)
    if spec.rounding_noise:
        rounding.perturb_layers(spec.rounding_noise)
    if spec.low_precision_noise:
        rounding.PerturbLowPrecision().__enter__()
    if not spec.dropout:
        names = ("dropout", "dropout1d", "dropout2d", "dropout3d")
        vars(F).update(dict.fromkeys(names, _no_dropout))
    file_stores.note(store)
    recorder = Recorder(spec, store.scratch, own_rank())
    OptimizerHooks(recorder, after_step=after_step).install()
    _seed(own_rank())
    run_as_main(request.path, request.argv)
