"""Recording a script's optimizer steps through torch's global hooks, and stopping it after them."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import torch_private
from ..launch.rank import finish, report_status
from ..observe import flags, shards, structure
from ..observe.store import Run, Stored
from ..result import RankFacts
from ..seeding import set_torch_random_state, torch_random_state
from .graphs import TrainingGraphs
from .models import Layout, Models, live, local, parameters_of, same_but_for_prefixes
from .record import ScriptStep

# One optimizer may run this many times as often as was asked, while a rarer one is waited for.
PATIENCE = 5


class ObserverError(BaseException):
    """No fault of the script's, which must not catch it either."""


@contextmanager
def _observing() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        raise ObserverError(f"{type(error).__name__}: {error}") from error


@dataclass
class _Open:
    """The step in progress."""

    parameters: dict[str, Tensor]
    leader: ScriptStep | None
    before: dict[str, Stored]
    gradients: dict[str, Stored | None] = field(default_factory=dict)
    closure_losses: list[float | None] = field(default_factory=list)


class StepWatcher:
    """Given `follow`, each optimizer applies that run's gradients, once its own are recorded.

    Both runs then take every step from equal weights and equal optimizer state, and Adam cannot
    turn a difference in rounding into a difference in the update.
    """

    def __init__(
        self,
        rank: int,
        steps: int,
        run: Run,
        follow: Run | None,
        models: Models,
        graphs: TrainingGraphs,
    ) -> None:
        self._rank, self._wanted, self._run, self._follow = rank, steps, run, follow
        self._models, self._graphs = models, graphs
        self._depth = 0  # One optimizer may step another, as ZeroRedundancyOptimizer does.
        self._open: _Open | None = None
        self._counts = Counter[int]()
        self._latest: dict[str, Stored] = {}
        self._backward_passes = 0
        self._pending: list[Tensor] = []
        self._losses: list[float] = []

    def install(self) -> None:
        backward = torch.autograd.backward

        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            self._note_backward(tensors)
            backward(tensors, *args, **kwargs)

        torch.autograd.backward = torch_private.untraced(watched_backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        report_status("waiting for the first optimizer step")

    @torch.compiler.disable
    def _note_backward(self, loss: object) -> None:
        if isinstance(loss, Tensor) and not torch_private.in_backward():
            self._backward_passes += 1
            if loss.numel() == 1:
                self._pending.append(local(loss.detach()).clone())

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        # A fused optimizer is called even for a step that the gradient scaler wants skipped.
        if self._depth > 1 or getattr(optimizer, "found_inf", False):
            return None
        with _observing():
            self._begin(optimizer)
            if callable(closure := kwargs.get("closure")):
                return args, {**kwargs, "closure": self._watched(closure)}
            if len(args) > 1 and callable(args[1]):
                return (args[0], self._watched(args[1]), *args[2:]), kwargs
        self._take_gradients(None)
        return None

    def _begin(self, optimizer: Optimizer) -> None:
        parameters = self._models.named(optimizer)
        leader = self._follow and self._follow.step(self._rank, len(self._losses) + 1)
        assert leader is None or isinstance(leader, ScriptStep)
        names = leader.weights.keys() if leader else parameters.keys()
        if names != parameters.keys() and same_but_for_prefixes(names, parameters):
            parameters = dict(zip(names, parameters.values(), strict=True))
        before = {n: self._latest.get(n) or self._store(p) for n, p in parameters.items()}
        self._open = _Open(parameters, leader, before)

    def _store(self, tensor: Tensor) -> Stored:
        return self._run.store(local(tensor))

    def _watched(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def watched() -> Any:
            self._graphs.updating = False
            return self._take_gradients(closure())

        return torch_private.untraced(watched)

    @torch.compiler.disable
    def _take_gradients(self, loss: Any) -> Any:
        """Returns the loss that the optimizer is to see. LBFGS evaluates its closure repeatedly."""
        step = self._open
        assert step is not None
        evaluation = len(step.closure_losses)
        is_number = type(loss) is Tensor and loss.numel() == 1
        theirs = step.leader.gradients if step.leader else {}
        with _observing():
            step.closure_losses.append(float(loss) if is_number else None)
            for name, parameter in step.parameters.items():
                key = f"{name}, evaluation {evaluation + 1}" if evaluation else name
                step.gradients[key] = self._swap_gradient(parameter, theirs.get(key))
        self._graphs.updating = True
        led = step.leader.closure_losses[evaluation : evaluation + 1] if step.leader else []
        if is_number and led and led[0] not in (None, step.closure_losses[-1]):
            return loss.new_tensor(led[0]).reshape(loss.shape)
        return loss

    def _swap_gradient(self, parameter: Tensor, theirs: Stored | None) -> Stored | None:
        if (gradient := parameter.grad) is None:
            return None
        wanted = getattr(parameter, "placements", None)
        if isinstance(gradient, DTensor) and wanted not in (None, gradient.placements):
            # A partial sum means nothing by itself. The optimizer would reduce it next.
            gradient = parameter.grad = gradient.redistribute(placements=wanted)
        own = self._store(gradient)
        if theirs and theirs != own and theirs.shape == own.shape:
            if gradient.is_sparse:
                parameter.grad = theirs.load().to(gradient.device).to_sparse(gradient.sparse_dim())
            else:
                local(gradient).copy_(theirs.load())
        return own

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth or (step := self._open) is None:
            return
        if not step.closure_losses:  # It never called its closure.
            self._take_gradients(None)
        self._open, self._graphs.updating = None, False
        with _observing():
            self._write(step)
            self._catch_up(step)
            done = self._has_seen_enough()
        if done:
            finish()

    def _write(self, step: _Open) -> None:
        self._losses.append(sum(map(float, self._pending)) if self._pending else math.nan)
        self._pending.clear()
        self._counts.update(map(id, step.parameters.values()))
        number, models, seen = len(self._losses), self._models, self._graphs.seen
        activity = self._graphs.finish_step(number, warm_up=number == 1)
        device = next(iter(step.parameters.values())).device
        switches = flags.read_flags(device.type)
        weights = {name: self._store(parameter) for name, parameter in step.parameters.items()}
        self._latest |= weights
        record = ScriptStep(
            loss=self._losses[-1],
            gradients=step.gradients,
            weights=weights,
            buffers={name: self._store(buffer) for name, buffer in models.buffers().items()},
            shares_buffers=False,
            float32_flags=switches,
            before=step.before,
            layouts={n: models.layouts.get(id(p), Layout()) for n, p in step.parameters.items()},
            closure_losses=step.closure_losses,
            backward_passes=self._backward_passes,
            random_state=torch_random_state(),
            device=device.type,
            gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            backends=list(dict.fromkeys(graph.backend for graph in seen)),
            low_precision=max((graph.low_precision for graph in seen), default=""),
            tf32=flags.reduce_precision(switches, models.modules(nn.Module)),
            drew_random=activity.drew_random,
            compiled_update=activity.in_optimizer,
            collectives=torch_private.collectives_so_far(),
            leaves_autocast=any(graph.leaves_autocast for graph in seen),
            memory_budget=torch_private.activation_memory_budget(),
            has_sparse_embedding=any(table.sparse for table in models.modules(nn.Embedding)),
            sync_was_off=not all(ddp.require_forward_param_sync for ddp in models.modules(DDP)),
        )
        self._run.write(self._rank, number, record, self._facts())
        report_status(f"after optimizer step {number}")

    def _facts(self) -> RankFacts:
        models, graphs, sizes = self._models, self._graphs, self._models.sizes()
        held, whole = map(sum, zip(*sizes.values(), strict=True))
        return RankFacts(
            nesting="; ".join(map(structure.nesting, models.roots)) or "no module",
            group_size=dist.get_world_size() if dist.is_initialized() else None,
            mesh=next(filter(None, map(shards.mesh, models.roots)), ""),
            held_share=held / max(1, whole),
            compiled_share=graphs.share(sizes, self._counts),
            graphs=graphs.graphs(),
            uncompiled_steps=graphs.uncompiled_steps,
            breaks=graphs.breaks(),
            recompiles=graphs.recompiles,
            splits=graphs.splits(models.names),
            losses=self._losses,
            dist_backend=str(dist.get_backend()) if dist.is_initialized() else "",
            optimize_ddp=torch_private.current_optimize_ddp(),
        )

    def _catch_up(self, step: _Open) -> None:
        """A compiled optimizer rounds differently, and a compiled graph may skip a random draw."""
        if step.leader is None:
            return
        for name, parameter in step.parameters.items():
            own, theirs = self._latest[name], step.leader.weights.get(name)
            if theirs and theirs != own and theirs.shape == own.shape:
                local(parameter).data.copy_(theirs.load())
                self._latest[name] = theirs
        set_torch_random_state(step.leader.random_state)

    def _has_seen_enough(self) -> bool:
        most = max(self._counts.values())
        if most < self._wanted:
            return False
        gc.collect()
        held = (parameter for found in live(Optimizer) for parameter in parameters_of(found))
        return most >= PATIENCE * self._wanted or all(
            self._counts[id(parameter)] >= self._wanted for parameter in held
        )
