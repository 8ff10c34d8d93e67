"""A rank of a script's run: what is changed in it from outside, and the script itself."""

import os
import random
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

from ..core import torch_private
from ..core.recording import Event, RunSpec
from ..core.seeding import seed_all
from ..launch.as_main import run_as_main, run_module_as_main
from ..launch.rank import finish
from ..launch.worker import own_rank
from ..observe.audit import Auditor
from ..observe.audit.parameters import mark_empty_tensors
from ..observe.compilation import CompilationWatcher
from ..observe.flags import read_flags
from ..observe.fx_graph import CompiledGraph
from ..observe.hooks import OptimizerHooks
from ..observe.probes import Probes
from ..observe.recorder import Recorder
from ..reference import rounding
from ..sandbox import adapters
from . import changes, rehearsal
from .advise.apply import apply_order
from .advise.survey import Surveyor
from .advise.timer import Timer
from .attach.children import watch_children
from .attach.plan import Plan
from .stopping import Stopper


def seed(rank: int | str) -> None:
    """Alike in every run, and different on every rank, as processes that seed nothing are."""
    seed_all("script", rank)
    torch.manual_seed(torch.initial_seed())  # Also for a GPU that is initialised later.
    # Where a NumPy generator that is given no seed gets one.
    vars(np.random.bit_generator)["randbits"] = random.Random(rank).getrandbits


def _no_dropout(input: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    return input


def _perturb(spec: RunSpec) -> None:
    if spec.rounding_noise:
        rounding.perturb_layers(spec.rounding_noise)
    if spec.low_precision_noise:
        torch_private.enter_everywhere(lambda: rounding.PerturbLowPrecision(read_flags))
    if not spec.dropout:
        names = ("dropout", "dropout1d", "dropout2d", "dropout3d")
        vars(F).update(dict.fromkeys(names, _no_dropout))


def _watch_float32_regions(recorder: Recorder) -> Callable[[], None]:
    """Returns what to call before a backward pass. Under autocast, eager narrows that one too."""
    found: list[CompiledGraph] = []

    def before_compile(graph: CompiledGraph) -> None:
        if graph.float32_matmul and torch_private.backward_follows_autocast():
            found.extend([graph] * (graph.backend != "eager"))

    def before_backward() -> None:
        if found and not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            recorder.store.note(Event.FLOAT32_REGION)

    recorder.on_compile.append(before_compile)
    return before_backward


def install_observer(
    plan: Plan, is_watched: Callable[[], bool] = lambda: True
) -> Callable[[], None]:
    """Returns what to call if the script reaches its end."""
    request, spec = plan.request, plan.spec
    if request.rehearse:
        rehearsal.install(request.settings.world_size)
    if spec.cache:
        cache = plan.store.scratch / spec.cache
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": f"{cache}/triton"}
    if spec.order:
        apply_order(spec.order)
    if spec.timed_rounds is not None:
        Timer(plan, is_watched)
        return lambda: None
    _perturb(spec)
    mark_empty_tensors()
    recorder = Recorder(spec, plan.store.scratch, script_steps=request.settings.steps)
    changes.apply_change(recorder)
    changes.draw_as_eager(recorder)
    if spec.audit:
        Auditor(recorder)
    if spec.survey:
        Surveyor(recorder)
    if spec.probe_step:
        Probes(recorder)
    stopper = Stopper(plan, recorder, CompilationWatcher(recorder))
    stopper.end_at_join()
    OptimizerHooks(
        recorder,
        before_backward=_watch_float32_regions(recorder),
        is_watched=is_watched,
        after_step=stopper.after_step,
    ).install()
    return stopper.script_ended


def run_on_rank(plan: Plan) -> None:
    """In a process that the check itself has started, as torchrun would."""
    layer = plan.layer
    adapters.install(layer.directory, layer.stop, copies_mapped_files=layer.copies_mapped_files)
    script_ended, request = install_observer(plan), plan.request
    watch_children(plan)
    seed(own_rank())
    if request.form == "module":
        run_module_as_main(request.argv)
    else:
        run_as_main(request.path, request.argv)
    script_ended()
    finish(leave=True)
