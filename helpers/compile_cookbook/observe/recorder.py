"""Writing one rank's steps to disk."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .. import torch_private
from ..launch.rank import report_status
from ..plan import Plan, Stage
from ..result import Bucket, RankFacts
from . import checkpoint, shards, structure
from .flags import read_flags
from .graphs import GraphWatcher
from .store import Run, Step, Stored


class Recorder:
    """Only reads, with one exception: given `follow`, it takes on that run's weights after each
    step, so that both runs compute the next step from equal weights."""

    def __init__(
        self,
        plan: Plan,
        stage: Stage,
        rank: int,
        run: Run,
        follow: Run | None,
        graphs: GraphWatcher,
    ) -> None:
        self.run, self._steps = run, stage.steps
        self._plan, self._rank, self._follow = plan, rank, follow
        self._graphs = graphs
        self._gradients: dict[str, Stored | None] | None = None
        self._losses: list[float] = []

    def watch(self, model: nn.Module) -> None:
        structure.mark_plain(model)
        self._graphs.watch(model)

    def begin_training(self) -> None:
        self._graphs.begin_step()
        report_status(
            f"step {self._steps.start + len(self._losses)} of {self._plan.settings.steps}"
        )

    @torch.no_grad()
    def record_gradients(self, model: nn.Module) -> None:
        self._gradients = shards.gradients(model, self.run.store)

    def record_checkpoint(self, state: Mapping[str, Tensor]) -> None:
        number = self._steps.start + len(self._losses) - 1
        if not self._losses or not (step := self.run.step(self._rank, number)):
            raise RuntimeError("job.record_checkpoint needs a recorded step before it.")
        outcome = checkpoint.try_loading(self._plan.build_model(), state, step.weights)
        facts = replace(self.run.facts(self._rank, self._steps), checkpoint=outcome)
        self.run.write(self._rank, number, step, facts)

    @torch.no_grad()
    def record(self, model: nn.Module, loss: Tensor | float) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"job.record takes the model, not a {type(model).__name__}")
        if len(self._losses) == len(self._steps):
            raise RuntimeError(
                f"job.record was called more than {len(self._losses)} times. Call it once for "
                f"each optimizer step, not for each micro-batch."
            )
        number, store = self._steps[len(self._losses)], self.run.store
        self._losses.append(float(loss.full_tensor() if isinstance(loss, DTensor) else loss))
        parameters = structure.parameters(model)
        self._graphs.end_step(number, parameters, warm_up=number == self._steps.start)
        ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        step = Step(
            loss=self._losses[-1],
            gradients=self._gradients or shards.gradients(model, store),
            weights=shards.weights(model, store),
            buffers={name: store(buffer) for name, buffer in structure.buffers(model).items()},
            shares_buffers=ddp is not None and ddp.broadcast_buffers,
            float32_flags=read_flags(self._plan.settings.device),
        )
        self._gradients = None
        self.run.write(self._rank, number, step, self._facts(model, parameters, ddp))
        if self._follow and (leader := self._follow.step(self._rank, number)):
            shards.load(model, leader.weights)

    def _facts(
        self, model: nn.Module, parameters: dict[str, Tensor], ddp: nn.Module | None
    ) -> RankFacts:
        graphs = self._graphs
        names = {id(tensor): name for name, tensor in parameters.items()}
        sizes = self._plan.sizes
        total = sum(sizes.values())
        last = len(self._losses) == len(self._steps)
        reduced = torch_private.reducer_buckets(ddp) if ddp is not None and last else []
        return RankFacts(
            nesting=structure.nesting(model),
            group_size=dist.get_world_size() if dist.is_initialized() else None,
            mesh=shards.mesh(model),
            held_share=shards.held_elements(model) / total,
            compiled_share=sum(sizes.get(name, 0) for name in graphs.compiled_parameters) / total,
            graphs=graphs.graphs(),
            uncompiled_steps=graphs.uncompiled_steps,
            breaks=graphs.breaks(),
            recompiles=graphs.recompiles,
            splits=graphs.splits(names),
            ddp_buckets=[
                Bucket(i, sum(p.nbytes for p in held), [names.get(id(p), "?") for p in held])
                for i, held in enumerate(reduced)
            ],
            losses=self._losses,
            dist_backend=str(dist.get_backend()) if dist.is_initialized() else "",
            optimize_ddp=torch_private.current_optimize_ddp(),
        )
