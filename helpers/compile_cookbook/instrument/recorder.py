"""The recorder writes the optimizer steps of one rank to disk."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from traceback import FrameSummary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

from ..core import torch_private
from ..core.formats.outline import Box
from ..core.formats.results import Bucket, GraphBreak, RankFacts
from ..core.observations import AFTER_THE_LAST_STEP
from ..core.projection import PROJECTION_BYTES
from ..core.recording import Checkpoint, Conditions, Event, Hyperparameters, Step, TensorRecord
from ..core.seeding import numpy_random_state, set_torch_random_state, torch_random_state
from ..core.store import Store
from ..core.topology import Layout
from ..core.torch_private import reducer_buckets
from ..launch.in_rank.main import report_status
from ..launch.in_rank.worker import own_rank, own_world_size
from . import checkpoint, flags, following, room
from .calls import CallRecorder
from .compiler import dynamo
from .compiler.fx_graph import CompiledGraph
from .compiler.graphs import Activity, GraphWatcher
from .exchanges import ExchangeWatcher
from .meshes import MeshWatcher
from .model import structure
from .model.adapters import LocalParameter, by_kind, has_values
from .model.models import Models
from .model.outline import outline
from .pipeline_passes import PassWatcher


@dataclass
class OpenStep:
    """This is an optimizer step that has begun and has not yet ended."""

    parameters: dict[str, LocalParameter]  # These are all of this rank's parameters.
    updated: dict[str, LocalParameter]
    leader: Step | None  # This is the same step in the run that this run follows.
    before: dict[str, TensorRecord]
    # There is one table for each evaluation of a closure.
    gradients: list[dict[str, TensorRecord]] = field(default_factory=list)
    closure_losses: list[float | None] = field(default_factory=list)
    # These are the names in `updated` that had a gradient.
    with_gradient: set[str] = field(default_factory=set)
    unclipped: dict[str, TensorRecord] = field(default_factory=dict)
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)  # A listener sets it.
    # This is False for a step that only creates an optimizer's state, as `get_state_dict` takes.
    follows_backward: bool = False

    @cached_property
    def names(self) -> dict[int, str]:
        """Map the id of each parameter to its name."""
        return {id(local.parameter): name for name, local in self.parameters.items()}


class Recorder:
    """Call `begin_step`, `record_gradients` and `end_step` for each optimizer step.

    A run can follow another run, whose recordings are in `followed`. It then takes that run's
    weights after each step. Both runs compute each step from equal weights, so rounding errors
    cannot grow.

    `model_size` is the number of parameters in the plain model. It is given if the run will be
    compared with a single process, and frozen parameters and all buffers are then recorded too.

    If the model is too large to record for `script_steps` steps, its tensors are recorded as random
    projections. Weights cannot be restored from those, so the optimizer of every run gets the same
    substitute gradients. Apart from these cases, the recorder changes nothing in the run.
    """

    def __init__(
        self,
        store: Store,
        followed: Store | None,
        *,
        compiled: bool,
        steps: range | None = None,
        model_size: int | None = None,
        script_steps: int = 0,
        watcher: type[GraphWatcher] = GraphWatcher,
    ) -> None:
        self.store, self.models = store, Models()
        self.on_compile: list[Callable[[CompiledGraph], None]] = []
        self.on_begin: list[Callable[[OpenStep], None]] = []
        self.on_end: list[Callable[[int, OpenStep, Activity], None]] = []
        self.on_backward: list[Callable[[], None]] = []
        # These get the names whose gradients have just been recorded, before the update.
        self.on_gradients: list[Callable[[OpenStep, list[str]], None]] = []
        # These may change the weights after the update, before the weights are recorded.
        self.on_updated: list[Callable[[OpenStep], None]] = []
        self.graphs = watcher(self._note_compile)
        self.calls = CallRecorder(self)
        self.epoch_ends = self.backward_passes = self._backward_passes_before = 0
        self.losses: list[float | None] = []
        self.updates = Counter[str]()  # This counts the updates of each parameter.
        self.iterations = 0  # This counts the steps of the busiest optimizer.
        self.open: OpenStep | None = None
        # This is False in later steps, which are watched only to see what is compiled.
        self.keeps_tensors = True
        # If this is True, each random projection is stored with a sample of the real elements.
        self.keeps_samples = False
        self.follows_gradients = False
        self.exchanges: ExchangeWatcher | None = None
        self._followed, self._steps, self._model_size = followed, steps, model_size
        self.has_reference = bool(model_size)
        self._script_steps, self._projected = script_steps, False
        self._meshes, self._passes = MeshWatcher(), PassWatcher()
        self._boxes: list[Box] = []
        self._boxes_made_for: tuple[int, ...] = ()
        if self.has_reference:
            self._passes.install()
        if not compiled:
            dynamo.force_eager()

    def _note_compile(self, graph: CompiledGraph) -> None:
        self.store.note_backend(graph.backend)
        for listener in self.on_compile:
            listener(graph)

    @property
    def number(self) -> int:
        """Return the number of the step that will be recorded next."""
        return (self._steps.start if self._steps else 1) + len(self.losses)

    def _record(self, tensor: Tensor | None, layout: Layout | None = None) -> TensorRecord:
        if tensor is None or not self.keeps_tensors:
            return TensorRecord(None, layout or Layout(()))
        layout = layout or Layout(tuple(tensor.shape))
        if self._projected and math.prod(layout.shape) > room.ALWAYS_WHOLE:
            return TensorRecord(
                self.store.put_projection(tensor, with_sample=self.keeps_samples), layout
            )
        return TensorRecord(self.store.put_tensor(tensor), layout)

    def recorded_bytes(self, local: LocalParameter) -> int:
        """Return about how much disk space one record of this parameter takes."""
        size = math.prod(local.layout.shape) * local.weight.element_size()
        return min(size, 2 * PROJECTION_BYTES) if self._projected else size

    def _choose_form(self, parameters: list[LocalParameter]) -> None:
        """Switch to random projections if the model is too large, and check the disk space."""
        steps = self._script_steps
        if steps and not self._projected and room.needs_projections(parameters, steps):
            self._projected = True
            self.store.note(Event.PROJECTED)
        if steps and not self.losses and not self._followed:
            scratch, ranks = self.store.scratch, own_world_size()
            room.require_room(scratch, parameters, steps, ranks, projected=self._projected)

    def _weights(self, parameters: Mapping[str, LocalParameter]) -> dict[str, TensorRecord]:
        return {
            name: self._record(local.weight, local.layout) for name, local in parameters.items()
        }

    @torch.no_grad()
    def begin_step(self, updating: list[Tensor] | None = None) -> None:
        """Open a step. `updating` has the parameters of the optimizer that will step, if known."""
        if self._steps and self.number not in self._steps:
            raise RuntimeError(
                f"job.record was called more than {len(self._steps)} times. Call it once for "
                f"each optimizer step, not for each micro-batch."
            )
        followed = self._followed if self.keeps_tensors else None
        leader = followed.get("step", own_rank(), [self.number]) if followed else None
        self.models.find(updating or [])
        parameters = self.models.parameters()
        if self._model_size:
            self.open = OpenStep(parameters, parameters, leader, {})
        else:
            ids = set(map(id, updating or []))
            updated = {
                name: local for name, local in parameters.items() if id(local.parameter) in ids
            }
            trainable = {
                n: local for n, local in parameters.items() if local.parameter.requires_grad
            }
            self._choose_form(list((trainable | updated).values()))
            # The other trainable parameters are recorded too, since another rank may update them.
            # During a backward pass they are not ready yet, so `extend_step` adds them later.
            ready = {} if torch_private.in_backward() else trainable
            others = {name: local for name, local in ready.items() if has_values(local.weight)}
            self.open = OpenStep(parameters, updated, leader, self._weights(others | updated))
        for listener in self.on_begin:
            listener(self.open)

    @torch.no_grad()
    def extend_step(self, updating: list[Tensor]) -> bool:
        """Add another optimizer's parameters to the open step, and record their gradients.

        Returns False if they need a step of their own.
        """
        step = self.open
        assert step is not None
        names = [step.names.get(id(parameter)) for parameter in updating]
        added = {name: step.parameters[name] for name in names if name and name not in step.updated}
        if len(added) < len(updating) or not step.gradients:
            return False
        self.models.note_stepped(updating)
        step.updated |= added
        step.before |= self._weights(added)
        step.gradients[0] |= self._gradients(step, added, evaluation=0)
        return True

    @torch.no_grad()
    def record_gradients(self, closure_loss: float | None = None) -> None:
        step = self.open
        assert step is not None
        names = step.before or step.updated
        step.gradients.append(self._gradients(step, names, evaluation=len(step.gradients)))
        step.closure_losses.append(closure_loss)

    def _gradients(
        self, step: OpenStep, names: Collection[str], *, evaluation: int
    ) -> dict[str, TensorRecord]:
        """Record these parameters' gradients, and then replace them if the run is to follow."""
        table = {}
        for name in names:
            local = step.parameters[name]
            if (gradient := local.gradient()) is not None or name in step.updated:
                table[name] = self._record(gradient, local.gradient_layout or local.layout)
            if gradient is not None and name in step.updated:
                step.with_gradient.add(name)
        updated = {name: step.updated[name] for name in names if name in step.updated}
        if step.leader and self.follows_gradients:
            evaluations = [step.leader.gradients, *step.leader.later_gradients]
            for theirs in evaluations[evaluation : evaluation + 1]:
                following.take_gradients(updated, table, theirs, self.number)
        elif self._projected and not self._followed:
            following.take_gradients(updated, table, table, self.number)
        step.follows_backward = self.backward_passes > self._backward_passes_before
        for listener in self.on_gradients:
            listener(step, list(updated))
        return table

    @torch.no_grad()
    def end_step(self, loss: float | None) -> None:
        """Write the open step to disk, and then take the weights of the followed run, if any."""
        step = self.open
        assert step is not None
        number, self.open = self.number, None
        names, backward_passes = step.names, self.backward_passes
        for change_weights in self.on_updated:
            change_weights(step)
        self.graphs.activity.shares_gradients = 0 < self._backward_passes_before == backward_passes
        self._backward_passes_before = backward_passes
        activity = self.graphs.end_step(number, self.models, names, warm_up=not self.losses)
        self.losses.append(loss)
        self.updates.update(step.updated.keys())
        self.iterations = max(self.updates.values(), default=0)
        # A buffer that is not in the state dict is a cache, which compiled code may rightly skip.
        buffers = self.models.buffers(saved_only=not self._model_size)
        record = Step(
            loss=loss,
            gradients=step.gradients[0],
            weights=self._weights(step.updated),
            before=step.before,
            buffers={name: self._record(buffer) for name, buffer in buffers.items()},
            later_gradients=step.gradients[1:],
            closure_losses=step.closure_losses,
            backward_passes=backward_passes,
            random_state=torch_random_state(),
            conditions=self._conditions(step, activity),
            unclipped=step.unclipped,
            calls=self.calls.take(),
            epoch_ends=self.epoch_ends,
        )
        for listener in self.on_end:
            listener(number, step, activity)
        if self.keeps_tensors:
            record = replace(record, hyperparameters=step.hyperparameters)
            self.store.put("step", own_rank(), number, record)
        self.store.put("facts", own_rank(), number, self._facts(step.parameters, names))
        report_status(f"after optimizer step {number}")
        if self.exchanges:
            self.exchanges.before_backward = True
        if step.leader:
            following.take_weights(step.updated, record.weights, step.leader.weights)
            # The script may update the other parameters by hand, which lets them drift apart too.
            others = {n: step.parameters[n] for n in step.before if n not in step.updated}
            following.take_weights(others, step.before, step.leader.before)
            # The generators could drift apart, because a compiled graph may skip drawing random
            # numbers that it does not use.
            set_torch_random_state(step.leader.random_state)

    def end_run(self) -> None:
        """Record the calls of compiled code that came after the last step."""
        if self.keeps_tensors:
            calls = {key + AFTER_THE_LAST_STEP: one for key, one in self.calls.take().items()}
            ending = Step(calls=calls, epoch_ends=self.epoch_ends)
            self.store.put("ending", own_rank(), self.number - 1, ending)

    def record_checkpoint(self, plain: nn.Module, state: Mapping[str, Tensor]) -> None:
        """Load `state` into the plain model, and record its weights or why it did not load."""
        if not self.losses:
            raise RuntimeError("job.record_checkpoint needs a recorded step before it.")
        problem, number = checkpoint.try_loading(plain, state), self.number - 1
        loaded = {} if problem else structure.parameters(plain)
        weights = {name: self._record(weight) for name, weight in loaded.items()}
        for name in (name for name in loaded if isinstance(state.get(name), DTensor)):
            shard = by_kind(state[name])
            weights[name] = self._record(shard.weight, shard.layout)
        self.store.put("checkpoint", own_rank(), number, Checkpoint(number, weights, problem))

    def _conditions(self, step: OpenStep, activity: Activity) -> Conditions:
        """Describe the settings and events of this step that the comparison must allow for."""
        models, seen = self.models, self.graphs.seen
        devices = (local.weight.device for local in step.updated.values())
        device = next(devices, torch.device("cpu"))
        if (
            device.type == "cpu"
            and torch.cuda.is_initialized()
            and torch.cuda.max_memory_allocated()
        ):
            device = torch.device("cuda")  # The weights are offloaded, and the GPU computes.
        switches = flags.read_flags(device.type)
        return Conditions(
            device=device.type,
            gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            float32_flags=switches,
            tf32=flags.reduce_precision(switches, models.modules(nn.Module)),
            broadcasts_buffers=any(ddp.broadcast_buffers for ddp in models.modules(DDP)),
            sync_was_off=not all(ddp.require_forward_param_sync for ddp in models.modules(DDP)),
            has_sparse_embedding=any(table.sparse for table in models.modules(nn.Embedding)),
            memory_budget=torch_private.activation_memory_budget(),
            backends=list(dict.fromkeys(graph.backend for graph in seen)),
            low_precision=max((graph.low_precision for graph in seen), default=""),
            drew_random=activity.drew_random,
            numpy_state=numpy_random_state(),
            compiled_update=bool(activity.in_optimizer),
            low_precision_update=any(graph.low_precision for graph in activity.in_optimizer),
            seed=torch.initial_seed(),
            collectives=torch_private.collectives_so_far(),
            routed_activations=bool(self.exchanges and self.exchanges.routed),
            sent_activations=bool(self.exchanges and self.exchanges.sent),
            exchanged_activations=bool(self.exchanges and self.exchanges.exchanged),
        )

    def _outline(
        self,
        parameters: dict[str, LocalParameter],
        break_stacks: Mapping[GraphBreak, list[FrameSummary]],
    ) -> list[Box]:
        """Return the boxes of the nesting picture, which are made again only after a change."""
        roots, compiled = self.models.roots, self.graphs.compiled_parameters
        state = (len(parameters), len(compiled), len(break_stacks), *map(id, roots))
        if state != self._boxes_made_for:
            self._boxes, self._boxes_made_for = [], state
            # A model that cannot be drawn gets no picture, and must still get its verdict.
            with suppress(Exception):
                self._boxes = outline(roots, parameters, compiled, break_stacks)
        return self._boxes

    def _facts(self, parameters: dict[str, LocalParameter], names: dict[int, str]) -> RankFacts:
        """Summarise how this rank's model is wrapped, sharded and compiled so far."""
        graphs, roots = self.graphs, self.models.roots
        sizes = {name: math.prod(local.layout.shape) for name, local in parameters.items()}
        widest = max((local.mesh for local in parameters.values()), key=len, default=())
        held = sum(local.weight.numel() for local in parameters.values())
        # The compiled share counts only parameters that are trained, which leaves out an averaged
        # copy of the model.
        compiled = sum(sizes.get(name, 0) for name in graphs.compiled_parameters)
        trained = sum(sizes.get(name, 0) for name in {*graphs.compiled_parameters, *self.updates})
        # The buckets are listed only after the last step, because DDP rebuilds them in the second
        # step and listing them allocates their memory.
        is_last_step = self._steps is not None and self.number not in self._steps
        wrappers = self.models.modules(DDP) if is_last_step else []
        reduced = [bucket for ddp in wrappers for bucket in reducer_buckets(ddp)]
        breaks = graphs.breaks()
        return RankFacts(
            nesting="; ".join(map(structure.nesting, roots)) or "no module",
            group_size=dist.get_world_size() if dist.is_initialized() else None,
            mesh=" × ".join(widest),
            held_share=held / max(1, self._model_size or sum(sizes.values())),
            compiled_share=compiled / max(1, trained),
            graphs=graphs.graphs(),
            graph_digests=graphs.digests(),
            uncompiled_steps=graphs.uncompiled_steps,
            breaks=list(breaks),
            recompiles=graphs.recompiles,
            splits=graphs.splits(names),
            ddp_buckets=[
                Bucket(index, sum(p.nbytes for p in held), [names.get(id(p), "?") for p in held])
                for index, held in enumerate(reduced)
            ],
            losses=self.losses,
            dist_backend=str(dist.get_backend()) if dist.is_initialized() else "",
            optimize_ddp=torch_private.current_optimize_ddp(),
            gave_up=graphs.gave_up,
            outline=self._outline(parameters, breaks),
            device_mesh=self._meshes.largest,
            pipeline_passes=self._passes.take(),
            parameter_order=list(parameters) if reduced else [],
        )
