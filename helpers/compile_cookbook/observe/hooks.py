"""Driving the recorder through torch's global hooks, for a script that knows nothing of it."""

import errno
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..core import torch_private
from ..core.errors import NoRoom, ObserverError
from ..core.recording import Event
from ..launch.rank import report_status
from ..launch.worker import own_rank
from .adapters import local
from .models import live
from .recorder import Recorder

# One optimizer may run this many times as often as was asked, while a rarer one is waited for.
PATIENCE = 5
_SMALL_LR = 1e-3


@contextmanager
def _observing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NoRoom if error.errno in (errno.ENOSPC, errno.EDQUOT) else ObserverError
        raise kind(f"{type(error).__name__}: {error}.") from error
    except Exception as error:
        raise ObserverError(f"{type(error).__name__}: {error}") from error


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    return vars(optimizer).get("param_groups", [])


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in _groups(optimizer) for parameter in group["params"]]


def _is_not_finite(loss: Tensor) -> bool:
    """Reading a value would end a CUDA graph's capture, and cut an XLA graph in two."""
    capturing = loss.is_cuda and torch.cuda.is_current_stream_capturing()
    return (loss.is_cpu or (loss.is_cuda and not capturing)) and not loss.isfinite()


class OptimizerHooks:
    """A step's loss is the sum of the scalars that `backward` was called on."""

    def __init__(
        self,
        recorder: Recorder,
        *,
        before_backward: Callable[[], None] = lambda: None,
        is_watched: Callable[[], bool] = lambda: True,
        after_step: Callable[["OptimizerHooks"], None] = lambda hooks: None,
    ) -> None:
        self._recorder, self._spec = recorder, recorder.spec
        self._on_backward, self._on_step = before_backward, after_step
        self._is_watched = is_watched  # Asked as a step begins.
        self._depth = 0  # One optimizer may step another, as ZeroRedundancyOptimizer does.
        self._backward_passes, self._in_backward_call = 0, False
        self._losses: list[Tensor] = []
        self._engines: set[int] = set()
        self._partitions: set[int] = set()  # The optimizers inside ZeRO, by id.

    def install(self) -> None:
        backward = torch.autograd.backward

        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._in_backward_call:  # A torch function mode calls it a second time.
                return backward(tensors, *args, **kwargs)
            self._note_backward(tensors)
            if self._spec.negate_rank == own_rank() and not torch_private.in_backward():
                tensors = torch_private.map_tensors(torch.neg, tensors)
            self._in_backward_call = True
            try:
                backward(tensors, *args, **kwargs)
            finally:
                self._in_backward_call = False

        torch.autograd.backward = torch_private.untraced(watched_backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        report_status("waiting for the first optimizer step")

    @torch.compiler.disable
    def _note_backward(self, tensors: object) -> None:
        if not torch_private.in_backward():
            self._on_backward()
            self._watch_deepspeed()
            self._recorder.graphs.activity.called_backward = True
            self._backward_passes += 1
            scalars = (t for t in torch_private.tensors_in(tensors) if t.numel() == 1)
            self._losses += (new := [local(scalar.detach()).clone() for scalar in scalars])
            if any(_is_not_finite(loss) for loss in new):  # A scaler may skip every such step.
                self._recorder.store.note(Event.LOSS_NOT_FINITE)

    def _watch_deepspeed(self) -> None:
        """ZeRO gives its optimizer flat partitions, so the step is recorded around all of that."""
        module = sys.modules.get("deepspeed.runtime.engine")
        for engine in live(module.DeepSpeedEngine) if module and not self._recorder.losses else []:
            if id(engine) not in self._engines and engine.optimizer and engine.zero_optimization():
                self._engines.add(id(engine))
                self._wrap_step(engine)

    def _wrap_step(self, engine: Any) -> None:
        zero, step = engine.optimizer, engine.optimizer.step

        @torch.compiler.disable
        def watched_step(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            with _observing():
                self._recorder.begin_step([p for p in engine.parameters() if p.requires_grad])
            self._raise_lr(zero.optimizer)
            self._take_gradients(None)
            found = step(*args, **kwargs)
            if getattr(zero, "overflow", False):  # fp16 overflowed, so ZeRO skipped this step.
                self._recorder.open, self._recorder.graphs.updating = None, False
            self._after_step(zero, args, kwargs)
            return found

        zero.step = functools.wraps(step)(watched_step)

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if not self._is_watched():
            return None
        if self._depth > 1 and self._engines:
            self._partitions.add(id(optimizer))
        # A fused optimizer is called even for a step that the gradient scaler wants skipped.
        if self._depth > 1 or getattr(optimizer, "found_inf", False):
            return None
        with _observing():
            self._recorder.begin_step(_parameters(optimizer))
        self._raise_lr(optimizer)
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1]), *args[2:]), kwargs
        self._take_gradients(None)
        return None

    def _raise_lr(self, optimizer: Optimizer) -> None:
        for group in _groups(optimizer) if self._spec.raise_lr else []:
            if group.get("lr") is not None and group["lr"] < _SMALL_LR:
                group["lr"] = group["lr"] + _SMALL_LR

    def _watched(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def watched() -> Any:
            self._recorder.graphs.updating = False
            return self._take_gradients(closure())

        return torch_private.untraced(watched)

    @torch.compiler.disable
    def _take_gradients(self, loss: Any) -> Any:
        """Returns the loss that the optimizer is to see: the followed run's, like the gradients."""
        step = self._recorder.open
        assert step is not None
        own = float(loss.detach()) if type(loss) is Tensor and loss.numel() == 1 else None
        theirs = step.leader.closure_losses[len(step.gradients) :] if step.leader else []
        with _observing():
            self._recorder.record_gradients(own)
        self._recorder.graphs.updating = True
        if own is not None and theirs and theirs[0] not in (None, own):
            return loss.new_tensor(theirs[0]).reshape(loss.shape)
        return loss

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth or (step := self._recorder.open) is None:
            return
        if not step.gradients:  # It never called its closure.
            self._take_gradients(None)
        self._recorder.graphs.updating = False
        with _observing():
            loss = sum(map(float, self._losses)) if self._losses else None
            self._losses.clear()
            self._recorder.end_step(loss, self._backward_passes)
        self._on_step(self)

    def has_seen(self, steps: int) -> bool:
        """Whether every live optimizer has taken `steps` steps, or the wait for one is over."""
        updates = self._recorder.updates
        if (most := max(updates.values(), default=0)) < steps:
            return False
        gc.collect()
        with _observing(), torch.no_grad():
            known = self._recorder.models.parameters()
        counts = {id(one.parameter): updates[name] for name, one in known.items()}
        optimizers = (one for one in live(Optimizer) if id(one) not in self._partitions)
        held = (parameter for optimizer in optimizers for parameter in _parameters(optimizer))
        return most >= PATIENCE * steps or all(counts.get(id(p), 0) >= steps for p in held)
