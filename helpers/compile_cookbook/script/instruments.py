"""Installing the instruments in a rank of a script, once that rank has imported torch."""

import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

from ..core import patches, torch_private
from ..core.errors import ObserverError
from ..core.recording import Event
from ..core.store import Store
from ..instrument import cuda_emulation
from ..instrument.changes import GoFurther, RecordToStep
from ..instrument.compiler.fx_graph import CompiledGraph
from ..instrument.further import Further
from ..instrument.hooks import OptimizerHooks
from ..instrument.inspection.parameters import mark_empty_tensors
from ..instrument.rank import Rank
from ..instrument.recorder import OpenStep, Recorder
from ..instrument.stopping import Stopper
from ..instrument.unclipped import UnclippedGradients
from .instructions import RunInstructions

# The folders of the caches are read each time that they are needed.
_READ_AT_IMPORT = re.compile(r"(TORCH_?DYNAMO|TORCH_?INDUCTOR|TORCH_COMPILE)_\w+(?<!_DIR)")


def _watch_float32_regions(recorder: Recorder) -> Callable[[], None]:
    """Notice a compiled float32 matmul whose backward pass would run in lower precision.

    Returns the function to call before each backward pass. It records nothing if the backward pass
    itself runs under autocast, because eager then uses the lower precision too.
    """
    affected_graphs: list[CompiledGraph] = []

    def before_compile(graph: CompiledGraph) -> None:
        if graph.backend == "eager":
            return
        if graph.float32_matmul and torch_private.backward_follows_autocast():
            affected_graphs.append(graph)

    def before_backward() -> None:
        if affected_graphs and not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            recorder.store.note(Event.FLOAT32_REGION)

    recorder.on_compile.append(before_compile)
    return before_backward


def _require_unchanged_compiler_variables(
    instructions: RunInstructions, recorder: Recorder
) -> None:
    """Dynamo and Inductor read their variables when they are imported, which we have done already.

    In a plain launch that happens later, so a script can set them after `import torch`. If it
    does, the run ends, and the check starts it again with those variables set from the start.
    """
    before = dict(os.environ)

    def look(step: OpenStep) -> None:
        changed = {name: value for name, value in os.environ.items() if before.get(name) != value}
        if late := {name: changed[name] for name in filter(_READ_AT_IMPORT.fullmatch, changed)}:
            recorder.store.put("variables", 0, 0, late)
            instructions.end_run(Event.SETS_VARIABLES)

    recorder.on_begin.append(look)


def install_instruments(
    instructions: RunInstructions, is_rank: Callable[[], bool] = lambda: True
) -> tuple[Rank, Callable[[], None]]:
    """Set this process up for the run.

    Returns the `Rank`, and the function to call if the script reaches its end.
    """
    settings = instructions.request.settings
    for file, content in instructions.spec.patched_files:
        if Path(file).read_bytes() != content:
            raise ObserverError(f"the sandbox could not show the patched copy of {file}")
    if instructions.request.emulates_cuda:
        cuda_emulation.install(settings.world_size)
    # The instruments find the job's modules and tensors through the garbage collector, which no
    # longer lists an object once it is frozen.
    patches.replace(gc, "freeze", lambda: None, patches.Layer.ENVIRONMENT)
    records, followed_path = instructions.records, instructions.followed
    store = Store(records.parent, records.name)
    followed = Store(followed_path.parent, followed_path.name) if followed_path else None
    longer = instructions.spec.get(RecordToStep)
    options = {"script_steps": max(settings.steps, longer.step if longer else 0)}
    rank = Rank(instructions.spec, store, followed, options, is_rank)
    rank.apply_changes()
    if not rank.is_recorded:
        return rank, lambda: None
    if not (instructions.spec.follows or instructions.spec.variables):
        _require_unchanged_compiler_variables(instructions, rank.recorder)
    mark_empty_tensors()
    watch_until = instructions.deadline - 0.2 * settings.timeout
    further, half_time = None, instructions.deadline - 0.5 * settings.timeout
    if asked := instructions.spec.get(GoFurther):
        further = Further(rank, settings.steps, half_time, shortens_epochs=asked.shortens_epochs)
    stopper = Stopper(rank, further, steps=settings.steps, watch_until=watch_until)
    torch_private.count_sends_and_receives()
    OptimizerHooks(
        rank.recorder,
        before_backward=_watch_float32_regions(rank.recorder),
        is_watched=is_rank,
        after_step=stopper.after_step,
        unclipped=UnclippedGradients(rank.recorder),
    ).install()
    return rank, stopper.script_ended
