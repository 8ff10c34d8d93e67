"""This module calls the recorder from torch's global hooks, so that a script needs no changes."""

import gc
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..core import patches, torch_private
from ..core.errors import observing
from ..core.recording import Event
from ..launch.in_rank.main import report_status
from .model.adapters import local
from .model.models import live
from .recorder import Recorder
from .unclipped import UnclippedGradients

# While the check waits for an optimizer that rarely steps, another optimizer may take this many
# times the requested number of steps.
PATIENCE = 5


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    groups = vars(optimizer).get("param_groups", [])
    return [parameter for group in groups for parameter in group["params"]]


def _is_not_finite(loss: Tensor) -> bool:
    """Return whether the loss is NaN or infinite, or False if it cannot safely be read.

    Reading a value would break the capture of a CUDA graph, and would split an XLA graph in two.
    """
    capturing = loss.is_cuda and torch.cuda.is_current_stream_capturing()
    return (loss.is_cpu or (loss.is_cuda and not capturing)) and not loss.isfinite()


def _steps_in_progress() -> int:
    """Return how many calls of an optimizer's `step` are on this thread's stack.

    torch calls no hook when `step` raises, so only the stack can tell that such a call is over.
    """
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(
        code.co_name == "watched_zero_step"
        or ("wrapper" in code.co_name and code.co_filename.endswith("optim/optimizer.py"))
        for code in codes
    )


class OptimizerHooks:
    """These hooks tell the recorder when an optimizer step begins and ends.

    A step's loss is the sum of the scalars that `backward` was called on.

    Optimizers that step from hooks inside one backward pass count as a single step together,
    because there may be one for each parameter and torch.compile may change their order.
    """

    def __init__(
        self,
        recorder: Recorder,
        *,
        before_backward: Callable[[], None] = lambda: None,
        is_watched: Callable[[], bool] = lambda: True,
        after_step: Callable[["OptimizerHooks"], None] = lambda hooks: None,
        unclipped: UnclippedGradients | None = None,
    ) -> None:
        self._recorder = recorder
        self._on_backward, self._on_step = before_backward, after_step
        self._is_watched = is_watched  # This is called at the start of each step.
        self._depth = 0  # One optimizer may step another, as ZeroRedundancyOptimizer does.
        self._in_backward_call = False
        self._ends_with_backward = False  # The open step began inside the current backward pass.
        self._losses: list[Tensor] = []
        self._unclipped = unclipped
        self._scalers = weakref.WeakSet[GradScaler]()
        self._engines: set[int] = set()
        # These are the ids of the optimizers inside DeepSpeed's ZeRO.
        self._partitions: set[int] = set()

    def install(self) -> None:
        patches.wrap(torch.autograd, "backward", self._watched_backward, patches.Layer.OBSERVER)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        report_status("waiting for the first optimizer step")

        @patches.around(GradScaler, "__init__", patches.Layer.OBSERVER)
        def watched_init(init: Any, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
            init(scaler, *args, **kwargs)
            self._scalers.add(scaler)

    def _watched_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._in_backward_call:  # A torch function mode calls it a second time.
                return backward(tensors, *args, **kwargs)
            self._note_backward(tensors)
            self._in_backward_call = True
            try:
                backward(tensors, *args, **kwargs)
            finally:
                self._in_backward_call = False
            self._after_backward()
            if self._ends_with_backward:
                self._end_step()

        return torch_private.untraced(watched_backward)

    @torch.compiler.disable
    def _after_backward(self) -> None:
        if self._unclipped:
            with observing():
                self._unclipped.after_backward()

    def _unscaled(self, loss: Tensor) -> Tensor:
        """Return a copy of the loss as it was before a gradient scaler multiplied it."""
        scales = [
            one._scale for one in self._scalers if one.is_enabled() and one._scale is not None
        ]
        return loss / scales[0].to(loss.device) if len(scales) == 1 else loss.clone()

    def _close_steps_that_raised(self, in_progress: int) -> None:
        """A step that raised is recorded as far as it got, so that both runs count it alike."""
        if self._depth <= in_progress:
            return
        self._depth, recorder = in_progress, self._recorder
        if in_progress or recorder.open is None:
            return
        # A forward pass after the exception was wrongly counted as part of the optimizer step.
        recorder.graphs.activity.in_optimizer.clear()
        if recorder.open.gradients:
            self._end_step()
        else:
            recorder.open, recorder.graphs.updating = None, False

    @torch.compiler.disable
    def _note_backward(self, tensors: object) -> None:
        if not torch_private.in_backward():
            self._close_steps_that_raised(_steps_in_progress() if self._depth else 0)
            self._on_backward()
            self._watch_deepspeed()
            self._recorder.graphs.activity.backward_calls += 1
            self._recorder.backward_passes += 1
            if not torch_private.is_being_traced():
                with observing():
                    for listener in self._recorder.on_backward:
                        listener()
            if self._unclipped:
                self._unclipped.before_backward()
            # A pass on the meta device or on fake tensors, as for counting FLOPs, has no loss.
            scalars = (t for t in torch_private.tensors_in(tensors) if t.numel() == 1)
            real = (t for t in scalars if not (t.is_meta or torch_private.is_fake(t)))
            new_losses = [self._unscaled(local(scalar.detach())) for scalar in real]
            self._losses += new_losses
            # This is noted now, because a gradient scaler may skip every step that has such a loss.
            if any(_is_not_finite(loss) for loss in new_losses):
                self._recorder.store.note(Event.LOSS_NOT_FINITE)

    def _watch_deepspeed(self) -> None:
        """Record the step around ZeRO's own `step`, whose inner optimizer sees only flat shards."""
        module = sys.modules.get("deepspeed.runtime.engine")
        if not module or self._recorder.losses:
            return
        for engine in live(module.DeepSpeedEngine):
            if id(engine) not in self._engines and engine.optimizer and engine.zero_optimization():
                self._engines.add(id(engine))
                self._wrap_step(engine)

    def _wrap_step(self, engine: Any) -> None:
        zero = engine.optimizer

        @patches.around(zero, "step", patches.Layer.OBSERVER)
        @torch.compiler.disable
        def watched_zero_step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._close_steps_that_raised(0)
            self._depth += 1
            with observing():
                self._recorder.begin_step([p for p in engine.parameters() if p.requires_grad])
            self._take_gradients(None)
            result = step(*args, **kwargs)
            if getattr(zero, "overflow", False):  # fp16 overflowed, so ZeRO skipped this step.
                self._recorder.open, self._recorder.graphs.updating = None, False
            self._after_step(zero, args, kwargs)
            return result

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._depth and (in_progress := _steps_in_progress()):
            self._close_steps_that_raised(in_progress - 1)
        self._depth += 1
        if not self._is_watched():
            return None
        if self._depth > 1 and self._engines:
            self._partitions.add(id(optimizer))
        # A fused optimizer is called even for a step that the gradient scaler wants skipped.
        if self._depth > 1 or getattr(optimizer, "found_inf", False):
            return None
        if self._ends_with_backward:
            with observing():
                if self._recorder.extend_step(_parameters(optimizer)):
                    self._recorder.graphs.updating = True
                    return None
            self._end_step()
        with observing():
            self._recorder.begin_step(_parameters(optimizer))
        self._ends_with_backward = self._in_backward_call and torch_private.in_backward()
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1]), *args[2:]), kwargs
        self._take_gradients(None)
        return None

    def _watched(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap an optimizer's closure, so that the gradients are recorded after each call of it."""

        def watched() -> Any:
            self._recorder.graphs.updating = False
            return self._take_gradients(closure())

        return torch_private.untraced(watched)

    @torch.compiler.disable
    def _take_gradients(self, loss: Any) -> Any:
        """Record the gradients, and return the loss that the optimizer should see.

        If this run follows another, the optimizer gets that run's loss along with its gradients.
        """
        step = self._recorder.open
        assert step is not None
        own = float(loss.detach()) if type(loss) is Tensor and loss.numel() == 1 else None
        theirs = step.leader.closure_losses[len(step.gradients) :] if step.leader else []
        with observing():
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
        if not step.gradients:  # The optimizer never called its closure.
            self._take_gradients(None)
        self._recorder.graphs.updating = False
        if not self._ends_with_backward:
            self._end_step()

    @torch.compiler.disable
    def _end_step(self) -> None:
        self._ends_with_backward = self._recorder.graphs.updating = False
        with observing():
            loss = sum(map(float, self._losses)) if self._losses else None
            self._losses.clear()
            self._recorder.end_step(loss)
        self._on_step(self)

    def has_seen(self, steps: int) -> bool:
        """Return whether all live optimizers have taken `steps` steps, or `PATIENCE` ran out."""
        updates = self._recorder.updates
        if (most := max(updates.values(), default=0)) < steps:
            return False
        with observing(), torch.no_grad():
            known = self._recorder.models.parameters()
        counts = {id(one.parameter): updates[name] for name, one in known.items()}

        def all_have_stepped() -> bool:
            optimizers = (one for one in live(Optimizer) if id(one) not in self._partitions)
            held = (parameter for optimizer in optimizers for parameter in _parameters(optimizer))
            return all(counts.get(id(parameter), 0) >= steps for parameter in held)

        if most >= PATIENCE * steps or all_have_stepped():
            return True
        gc.collect()  # The optimizer that has not stepped may be one that the script discarded.
        return all_have_stepped()
