"""XLA compiles without Dynamo, so it needs its own way to run eagerly and to count graphs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...core import patches
from ...core.formats.results import Recompile
from ..model.models import Models
from .fx_graph import CompiledGraph
from .graphs import Activity, GraphWatcher


@contextmanager
def _nothing() -> Iterator[None]:
    """Do nothing. Like `torch_xla.compile()`, this works as a context manager or a decorator."""
    yield


def configure(devices: int, *, eager: bool) -> None:
    """Set the number of devices and turn on eager mode if asked, before torch_xla starts."""
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    os.environ["CPU_NUM_DEVICES"] = str(devices)
    if not eager:
        return
    import torch_xla
    import torch_xla.distributed.spmd

    def leave_alone(function: Callable[..., Any] | None = None, *_: Any, **__: Any) -> Any:
        return function or _nothing()

    change = patches.Layer.CHANGE
    # This is XLA's equivalent of Dynamo's `set_stance("force_eager")`.
    torch_xla.experimental.eager_mode(True)
    patches.replace(torch_xla, "compile", leave_alone, change)
    # Eager mode under SPMD can deadlock, and sometimes gives a wrong gradient, so the eager run is
    # not sharded. These two patches can go once torch_xla runs SPMD eagerly without such faults.
    patches.replace(torch_xla.runtime, "use_spmd", lambda *_, **__: None, change)
    spmd = torch_xla.distributed.spmd
    patches.replace(spmd, "mark_sharding", lambda tensor, *_, **__: tensor, change)


def _counts() -> tuple[int, int, int]:
    """Return XLA's counts of compiled graphs, compiled single operations, and executions."""
    from torch_xla.debug.metrics import metric_data

    def count(*names: str) -> int:
        return sum((metric_data(name) or [0])[0] for name in names)

    return (
        count("CompileTime"),
        count("EagerOpCompileTime"),
        count("ExecuteTime", "ExecuteReplicatedTime"),
    )


class XlaWatcher(GraphWatcher):
    """This class reads XLA's counters to tell whether a step ran compiled.

    It did if XLA executed a whole graph in the step, and has compiled no single operation so far.
    """

    def __init__(self, on_compile: Callable[[CompiledGraph], None]) -> None:
        super().__init__(on_compile)
        self._whole = self._single = 0
        self._before: tuple[int, int, int] | None = None

    def begin_step(self) -> None:
        self._before = self._before or _counts()

    def end_step(
        self, number: int, models: Models, names: Mapping[int, str], *, warm_up: bool
    ) -> Activity:
        pairs = zip(_counts(), self._before or _counts(), strict=True)
        whole, single, executions = (now - before for now, before in pairs)
        self._whole, self._single, self._before = self._whole + whole, self._single + single, None
        if is_compiled := bool(executions and self._whole and not self._single):
            self.compiled_parameters |= set(names.values())
        else:
            self.uncompiled_steps.append(number)
        if whole and not warm_up:
            self.recompiles.append(Recompile(number, "the step", "XLA traced another graph"))
        return Activity(used_a_module=is_compiled)

    def graphs(self) -> int:
        return self._whole
