"""This module runs on a rank, and divides the time of a step among the parts of a `Breakdown`.

It notes the moment at which the rank passes from one part to another. On a GPU that moment is a
CUDA event, so a wait on the host counts only for as long as it leaves the GPU idle.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter
from torch.utils.hooks import RemovableHandle

from ..core import patches, torch_private
from ..instrument.compiler import dynamo, entry
from ..instrument.compiler.fx_graph import CompiledGraph

# A blocking collective makes the host wait in `Work.wait` with gloo. With NCCL it is put on the
# current stream by one of these methods of the process group.
_COLLECTIVES = ["allreduce", "allgather", "broadcast", "barrier", "alltoall_base"]
_COLLECTIVES += ["_allgather_base", "_reduce_scatter_base"]


@dataclass(frozen=True)
class _Mark:
    part: str  # The part that begins here.
    host: float
    event: Any

    def seconds_until(self, later: "_Mark") -> float:
        if self.event and later.event:
            return self.event.elapsed_time(later.event) / 1e3
        return later.host - self.host


class Clock:
    """A rank is in one phase of its step, and a call of another part can interrupt that phase."""

    def __init__(self) -> None:
        self.graphs = 0  # How many graphs have been compiled.
        self._marks: list[_Mark] = []  # It is empty while the clock is stopped.
        self._phase, self._interruptions = "loop", list[str]()
        self._in_optimizer = 0
        self._first_module: RemovableHandle | None = None
        self._has_patched = False
        dynamo.intercept_compiles(lambda graph: None, self._timed_graph)
        entry.around_compiled_calls(torch_private.untraced(self._compiled_call))

    def start(self) -> None:
        if not self._has_patched:
            self._patch()
        self._phase, self._interruptions = "loop", []
        self._append_mark()
        self._await_forward()

    def stop(self) -> tuple[Counter[str], Counter[str]]:
        """Return the seconds in each part, and the seconds that the host spent in each."""
        self._append_mark()
        self._stop_waiting()
        if self._marks[-1].event:
            torch.cuda.synchronize()
        marks, self._marks = self._marks, []
        seconds: Any = Counter()
        on_host: Any = Counter()
        for mark, later in itertools.pairwise(marks):
            seconds[mark.part] += mark.seconds_until(later)
            on_host[mark.part] += later.host - mark.host
        return seconds, on_host

    def _append_mark(self) -> None:
        event = None
        if torch.cuda.is_initialized() and torch.cuda.max_memory_reserved():
            if torch.cuda.is_current_stream_capturing():
                return
            (event := torch.cuda.Event(enable_timing=True)).record()
        part = self._interruptions[-1] if self._interruptions else self._phase
        part = "optimizer" if (part, self._phase) == ("compiled", "optimizer") else part
        self._marks.append(_Mark(part, time.perf_counter(), event))

    @torch.compiler.disable
    def _enter(self, phase: str) -> None:
        if self._marks:
            self._phase = phase
            self._append_mark()
            if phase == "eager":
                self._stop_waiting()
            else:
                self._await_forward()

    def _await_forward(self) -> None:
        """The hook is removed before compiled code runs, since Dynamo would compile it too."""
        if not (self._first_module or entry.is_in_compiled_call()):
            self._first_module = register_module_forward_pre_hook(self._before_module)

    def _stop_waiting(self) -> None:
        if self._first_module:
            self._first_module.remove()
            self._first_module = None

    def _before_module(self, module: nn.Module, args: object) -> None:
        # A transform in a data set may be a module too, but it has no parameters.
        if self._is_own_thread() and next(module.parameters(), None) is not None:
            self._enter("eager")

    def _compiled_call(self, call: Callable[..., Any], target: Any, args: Any, kwargs: Any) -> Any:
        self._enter("eager")
        return call(*args, **kwargs)

    def before_optimizer(self) -> None:
        self._in_optimizer += 1
        self._enter("optimizer")

    def after_optimizer(self) -> None:
        self._in_optimizer = max(0, self._in_optimizer - 1)
        self._enter("optimizer" if self._in_optimizer else "loop")

    @torch.compiler.disable
    def before_backward(self, tensors: object) -> None:
        """DDP and FSDP wait for their collectives in callbacks that run when all nodes are done.

        A callback that is queued by the first node runs before theirs.
        """
        self._enter("eager")
        if not (self._marks and dist.is_initialized() and dist.get_world_size() > 1):
            return

        def queue() -> None:
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._enter("communication"))

        for tensor in torch_private.tensors_in(tensors)[:1]:
            dynamo.on_backward(tensor, queue)

    @torch.compiler.disable
    def after_backward(self) -> None:
        # Lightning runs the whole pass in a closure, which the optimizer's step calls.
        self._enter("optimizer" if self._in_optimizer else "loop")

    def _is_own_thread(self) -> bool:
        return threading.current_thread() is threading.main_thread() or torch_private.in_backward()

    def _during(self, part: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (self._marks and self._is_own_thread()):
            return function(*args, **kwargs)
        self._interruptions.append(part)
        self._append_mark()
        try:
            return function(*args, **kwargs)
        finally:
            if self._marks and self._interruptions:
                self._interruptions.pop()
                self._append_mark()

    def _timed_graph(self, graph: CompiledGraph, compiled: Callable[..., Any]) -> Any:
        self.graphs += 1
        return lambda *args, **kwargs: self._during("compiled", compiled, *args, **kwargs)

    def _count_as(self, part: str, owner: Any, *names: str, only_for: str = "") -> None:
        def timed(original: Callable[..., Any]) -> Callable[..., Any]:
            def call(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
                if only_for and type(instance).__name__ != only_for:
                    return original(instance, *args, **kwargs)
                return self._during(part, original, instance, *args, **kwargs)

            return torch.compiler.disable(call)

        for name in (name for name in names if hasattr(owner, name)):
            patches.wrap(owner, name, timed, patches.Layer.OBSERVER)

    def _patch(self) -> None:
        """This comes after the first steps, so that Dynamo traces the job as it was written."""
        self._has_patched, backward = True, "CompiledFunctionBackward"
        self._count_as("compiled", BackwardCFunction, "apply", "apply_boxed", only_for=backward)
        self._count_as("data", DataLoader, "__iter__")
        self._count_as("data", _BaseDataLoaderIter, "__next__")
        self._count_as("communication", dist.Work, "wait")
        self._count_as("communication", dist.ProcessGroup, *_COLLECTIVES)
        self._count_as("communication", DDP, "_sync_buffers")
        if torch.cuda.is_initialized() and dist.is_initialized() and dist.get_world_size() > 1:
            # FSDP runs its collectives on other streams, and makes the main one wait for them.
            self._count_as("communication", torch.cuda.Stream, "wait_event")
