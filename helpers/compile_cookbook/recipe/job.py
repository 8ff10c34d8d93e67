"""What a training function receives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import Dataset, default_collate

from ..core.errors import UnsuitableModel, unknown
from ..core.torch_private import map_tensors
from ..instrument.model.structure import plain_modules
from ..instrument.recorder import Recorder
from ..launch.in_rank.main import report_status
from ..workloads.layers import MAY_BE_EMPTY, ROLES, has_weights
from ..workloads.plan import Plan, Stage
from .dataset import MicroBatches


class Job:
    """One rank's settings, model and data, and the `record` method that reports each step."""

    def __init__(
        self, plan: Plan, stage: Stage, rank: int, device: torch.device, recorder: Recorder | None
    ) -> None:
        """With no `recorder`, as in a timing, nothing is recorded."""
        self._plan, self._stage, self._recorder = plan, stage, recorder
        self._data_rank = plan.topology(stage.steps.start).data_rank(rank)
        settings = plan.settings
        self.rank = rank
        self.world_size = plan.xla_devices or stage.world_size
        self.tp_size = settings.tp_size
        self.pp_size = settings.pp_size
        self.cp_size = settings.cp_size
        self.stages_per_rank = plan.loop.stages_per_rank
        self.resumed = stage.steps.start > 1
        self.device = device
        self.dist_backend = settings.dist_backend
        self.backend = settings.backend
        self.mode = settings.mode if settings.backend == "inductor" else None
        self.cuda_graphs = (
            self.mode in ("reduce-overhead", "max-autotune") and settings.device == "cuda"
        )
        self.optimize_ddp = settings.optimize_ddp
        self.precision = settings.precision
        self.steps = len(stage.steps)
        self.accumulate = plan.loop.accumulate
        self.clip_norm = plan.loop.clip_norm
        # This exceeds the run's own time limit, so that a collective does not time out while
        # another rank is still compiling.
        self.timeout = timedelta(seconds=settings.timeout + 60)

    @property
    def scratch(self) -> Path:
        """A directory that the ranks of this run share, and that outlasts a restart."""
        path = (self._recorder.store.directory if self._recorder else self._plan.scratch) / "files"
        path.mkdir(parents=True, exist_ok=True)
        return path

    def model(self, device: torch.device | str | None = None) -> nn.Module:
        """A new model with the same weights on every rank, on this rank's device or on `device`."""
        if str(device) == "meta":
            with torch.device("meta"):
                return self._plan.build_model(adapted=False)
        return self._plan.build_model(adapted=False).to(device or self.device)

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """Return the model's repeated blocks.

        They are the modules in the list that the workload names. If it names none, they are those
        in the model's outermost ModuleLists and Sequentials, or else its children.
        """
        if "blocks" in self._plan.workload.layers:
            named = dict(plain_modules(model))
            model = named.get(f"{self.layer_names('blocks')[0]}.", model)
        return _blocks_in_lists(model) or list(filter(has_weights, model.children()))

    def layer_names(self, role: str) -> list[str]:
        """Name the plain model's modules that have a role, such as "colwise" or "after_blocks".

        If the model has none, the check ends as `unsupported`.
        """
        if role not in ROLES:
            raise unknown("role", role, ROLES)
        if not (names := self._plan.interface.layers[role]) and role not in MAY_BE_EMPTY:
            self.unsupported(
                f"This check needs {ROLES[role]}, and found none in this model. Give the names in "
                f'Workload(..., layers={{"{role}": ...}}).'
            )
        return list(names)

    def unsupported(self, reason: str) -> NoReturn:
        """End the check as `unsupported`, because the recipe does not suit the model."""
        raise UnsuitableModel(reason)

    def forward(self, model: Callable[..., Any], inputs: Any) -> Any:
        """Call `model(inputs)`, or pass the items by name or position if the model needs that."""
        return self._plan.interface.forward(model, inputs)

    def optimizer(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        return self._plan.workload.optimizer(parameters)

    def batches(self) -> Iterator[tuple[Any, Any]]:
        """Yield this rank's `(inputs, targets)`. Each step has `accumulate` of them."""
        for step in self._stage.steps[: self.steps]:
            batches = self._plan.micro_batches(step, self._data_rank, self.device)
            self._begin_step()
            yield from batches

    def whole_batches(self) -> Iterator[tuple[Any, Any]]:
        """Yield each step's micro-batches as one batch, which a pipeline schedule splits again."""
        # Zipping one iterator with itself takes `accumulate` consecutive batches at a time.
        batches = self.batches()
        for micro_batches in zip(*[batches] * self.accumulate, strict=True):
            yield map_tensors(
                lambda stacked: stacked.flatten(0, 1), default_collate([*micro_batches])
            )

    def dataset(self) -> Dataset[tuple[Any, Any]]:
        """Return every rank's micro-batches, on the CPU.

        The framework must distribute them to the ranks without shuffling.
        """
        return MicroBatches(self._plan, self._stage, self._begin_step)

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return self._plan.workload.loss(outputs, targets)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context that enables bf16 autocast if `precision` is `bf16`."""
        return self._plan.autocast(self.device.type)

    def record(self, model: nn.Module | Sequence[nn.Module], loss: Tensor | float | None) -> None:
        """Call on every rank, after `optimizer.step()` and before the gradients are cleared.

        `model` is the outermost wrapper, or a list of this rank's pipeline stages. `loss` is the
        mean over the step's micro-batches, or None on a pipeline stage that has none.
        """
        if recorder := self._recorder:
            if not recorder.open:
                self.record_gradients(model)
            if isinstance(loss, Tensor):
                loss = (loss.full_tensor() if isinstance(loss, DTensor) else loss).item()
            recorder.end_step(None if loss is None else float(loss))

    def record_gradients(self, model: nn.Module | Sequence[nn.Module]) -> None:
        """Call before a `step()` that also clears the gradients, and `record` after it."""
        roots: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not (roots and all(isinstance(root, nn.Module) for root in roots)):
            raise TypeError(f"job.record takes the model, not a {type(model).__name__}")
        if recorder := self._recorder:
            recorder.models.roots = roots
            recorder.begin_step()
            recorder.record_gradients()

    def record_checkpoint(self, state: Mapping[str, Tensor], prefix: str = "") -> None:
        """Check that loading `state` gives the plain model the weights of the last step.

        `prefix` is removed from each key first.
        """
        if recorder := self._recorder:
            state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
            recorder.record_checkpoint(self._plan.build_model(), state)

    def _begin_step(self) -> None:
        if recorder := self._recorder:
            recorder.graphs.begin_step()
            report_status(f"step {recorder.number} of {self._plan.settings.steps}")


def _blocks_in_lists(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return [child for child in module if has_weights(child)]
    return [block for child in module.children() for block in _blocks_in_lists(child)]
