"""These are the ways in which one run of a job can differ from another.

docs/check.md says when each is used. Each `apply` imports what it needs itself, because the process
that plans the runs also imports this module and should not have to wait for Dynamo to load.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...core.spec import RankChange

if TYPE_CHECKING:
    from ..rank import Rank


@dataclass(frozen=True)
class Inspect(RankChange):
    """Look for the mistakes that the warnings are about. Only an eager run can be inspected."""

    # If this is True, the job sees parameter names without a wrapper's prefix, such as
    # `_orig_mod.`.
    plain_names: bool = False
    only_in_main_run = True

    def apply(self, rank: Rank) -> None:
        from ..inspection import Inspector

        Inspector(rank.recorder, plain_names=self.plain_names)


@dataclass(frozen=True)
class WatchTraining(RankChange):
    """In a script's eager run, watch its loaders, its learning rates and its tied weights."""

    only_in_main_run = True

    def apply(self, rank: Rank) -> None:
        from ..training import TrainingWatcher

        TrainingWatcher(rank.recorder, rank.passes, rank.optimizers)


@dataclass(frozen=True)
class CountBatches(RankChange):
    """Watch only a script's loaders. Unlike `WatchTraining`, this suits a compiled run."""

    def apply(self, rank: Rank) -> None:
        from ..training import watch_loaders

        watch_loaders(rank.recorder, rank.passes)


@dataclass(frozen=True)
class TakeSnapshots(RankChange):
    """Record the state that resuming needs, at the start and after each of these steps."""

    saved_after: tuple[int, ...] = ()

    def apply(self, rank: Rank) -> None:
        from ..training.snapshots import Snapshots

        snapshots = Snapshots(rank.recorder, rank.optimizers, self.saved_after)
        if self.saved_after:
            rank.has_enough_steps = lambda: len(rank.recorder.losses) > max(self.saved_after)
        else:  # The second update shows which copies of the weights are moving.
            rank.recorder.keeps_tensors = False
            rank.has_enough_steps = lambda: (
                snapshots.updates_seen > 1 or len(rank.recorder.losses) > 9
            )


@dataclass(frozen=True)
class FollowGradients(RankChange):
    """Once the run's own gradients are recorded, give its optimizer those of the followed run."""

    def apply(self, rank: Rank) -> None:
        rank.recorder.follows_gradients = True


@dataclass(frozen=True)
class RunUntilSettled(RankChange):
    """After the steps that are compared, keep training for as long as the script recompiles."""

    only_in_main_run = True

    def apply(self, rank: Rank) -> None:
        rank.runs_until_settled = True


@dataclass(frozen=True)
class RunToStep(RankChange):
    """After the steps that are compared, keep training until step number `step`."""

    step: int

    def apply(self, rank: Rank) -> None:
        rank.runs_to_step = self.step


@dataclass(frozen=True)
class RecordToStep(RankChange):
    """Record every step up to number `step`, even if the check would stop sooner."""

    step: int

    def apply(self, rank: Rank) -> None:
        rank.records_to_step = self.step


@dataclass(frozen=True)
class GoFurther(RankChange):
    """Keep recording a script after its first steps. See instrument/further.py."""

    shortens_epochs: bool = True

    def apply(self, rank: Rank) -> None:
        """The script's instruments read this change themselves, since it needs their deadline."""


@dataclass(frozen=True)
class NudgeWeights(RankChange):
    """After the first step, give the weights that are still near zero values of a usual size."""

    def apply(self, rank: Rank) -> None:
        from . import updates

        updates.nudge_after_first_step(rank.recorder)


@dataclass(frozen=True)
class HigherPrecision(RankChange):
    """In an eager run, compute in float32 whatever the compiled code computes in 16 bits."""

    only_in_optimizer: bool

    def apply(self, rank: Rank) -> None:
        from .precision import raise_precision

        raise_precision(rank.recorder, only_in_optimizer=self.only_in_optimizer)


@dataclass(frozen=True)
class WithoutInductor(RankChange):
    """Compile with `aot_eager`, unless a `CompilerChange` has chosen a backend."""

    def apply(self, rank: Rank) -> None:
        os.environ.setdefault("TORCH_BISECT_BACKEND", "aot_eager")


@dataclass(frozen=True)
class OnlyProcessGroups(RankChange):
    """Count a process of a command as a rank only once it has joined a process group."""

    def apply(self, rank: Rank) -> None:
        rank.needs_process_group = True


@dataclass(frozen=True)
class DrawLikeEager(RankChange):
    """Make Inductor generate the same random numbers as eager mode.

    This starts at the first graph that uses random numbers, unless `from_the_start` is set.
    """

    from_the_start: bool = False

    def apply(self, rank: Rank) -> None:
        from . import compiler_settings

        compiler_settings.draw_like_eager(
            rank.recorder, NO_CACHE, from_the_start=self.from_the_start
        )


@dataclass(frozen=True)
class FixedDropoutMasks(RankChange):
    """Make the dropout functions drop the same share of elements, but always the same ones."""

    def apply(self, rank: Rank) -> None:
        from . import noise

        noise.fix_dropout_masks()


@dataclass(frozen=True)
class RoundingNoise(RankChange):
    """Move the output of each layer by about one rounding error, in the direction of `sign`."""

    sign: int

    def apply(self, rank: Rank) -> None:
        from . import noise

        noise.perturb_layers(self.sign)


@dataclass(frozen=True)
class LowPrecisionNoise(RankChange):
    """Move every 16-bit and TF32 result by up to two rounding errors."""

    def apply(self, rank: Rank) -> None:
        from . import noise

        noise.perturb_low_precision()


@dataclass(frozen=True)
class WatchExchanges(RankChange):
    """Notice whether the ranks send each other activations."""

    def apply(self, rank: Rank) -> None:
        from ..exchanges import ExchangeWatcher

        rank.recorder.exchanges = ExchangeWatcher().__enter__()


@dataclass(frozen=True)
class RaiseLearningRate(RankChange):
    """Raise a small learning rate far enough for every weight to move in one step."""

    def apply(self, rank: Rank) -> None:
        from . import updates

        updates.raise_learning_rates()
        rank.recorder.keeps_samples = True


@dataclass(frozen=True)
class NegateLoss(RankChange):
    """Negate one rank's loss, to see whether that rank's gradient reaches the update."""

    on_rank: int

    def apply(self, rank: Rank) -> None:
        from . import updates

        updates.negate_loss(self.on_rank)


@dataclass(frozen=True)
class ProbeModules(RankChange):
    """Record each module's inputs and outputs, and their gradients, up to step `step`."""

    step: int

    def apply(self, rank: Rank) -> None:
        from .probes import Probes

        Probes(rank.recorder, self.step)


@dataclass(frozen=True)
class Setting:
    """This is a value for an attribute of one of torch's config modules."""

    module: str
    name: str
    value: object

    def __str__(self) -> str:
        return f"{self.module}.{self.name} = {self.value!r}"


@dataclass(frozen=True)
class CompilerChange(RankChange):
    """Compile with other settings or another backend, or leave one module uncompiled."""

    settings: tuple[Setting, ...] = ()
    backend: str | None = None
    eager_module: str | None = None  # This is the module's name in the plain model.
    # The remaining fields stand for changes that a user would make to the calls of compiled code.
    floats_as_tensors: bool = False
    eager_for_input_gradients: bool = False  # Calls with an input that requires grad stay eager.
    empty_cache: bool = False

    def apply(self, rank: Rank) -> None:
        from . import compiler_settings

        compiler_settings.enforce(self, rank.recorder)


NO_CACHE = CompilerChange(
    (
        Setting("torch._functorch.config", "enable_autograd_cache", False),
        Setting("torch._inductor.config", "fx_graph_cache", False),
    )
)
