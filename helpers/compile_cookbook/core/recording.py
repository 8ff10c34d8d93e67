"""What a run records for the judge. Recipes, scripts and the reference share this format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, Protocol

from .by_name import NamedStep, SampleDigests
from .formats.results import Failure, RankFacts, Remark
from .observations import Call, Compilation, Inspection, Probe, Save
from .placements import CompileSites, Times
from .topology import Layout
from .training import SavedFile, Snapshot, Training

if TYPE_CHECKING:  # The command line reads results without waiting for torch.
    import torch
    from torch import Tensor


class Event(StrEnum):
    """What happened on some rank of a run, whether or not the run got as far as a step."""

    CACHE_HIT = auto()
    # The compile cache was bypassed, because a graph's entry could be stale.
    CACHE_PASSED_OVER = auto()
    FALLBACK_RANDOM = auto()
    # A graph has a float32 region inside autocast, whose compiled backward pass would run in lower
    # precision. See https://github.com/pytorch/pytorch/issues/179804.
    FLOAT32_REGION = auto()
    LOSS_NOT_FINITE = auto()
    # Large tensors were recorded as random projections, so the optimizers were given substitute
    # gradients.
    PROJECTED = auto()
    STARTS_RANKS = auto()
    SETS_VARIABLES = auto()  # The script set environment variables too late for them to work.
    WENT_FURTHER = auto()  # The script was allowed to go on after its first steps.
    EPOCH_SHORTENED = auto()
    KEEPS_A_COPY = auto()  # A recipe has a second set of the model's parameters, such as an EMA.


class Values(Protocol):
    """A tensor on disk or in memory. Two that compare equal hold the same bits."""

    @property
    def dtype(self) -> torch.dtype: ...
    def load(self) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class InMemory:
    tensor: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def load(self) -> Tensor:
        return self.tensor


@dataclass(frozen=True)
class Projected:
    """A large tensor, of which only a random projection is kept.

    Equal tensors have equal projections.
    """

    projection: Values
    dtype: torch.dtype
    rms: float = field(compare=False)  # The tensor's RMS, as estimated from the projection.
    sample: Values | None = field(default=None, compare=False)  # Evenly spaced elements.

    def load(self) -> Tensor:
        return self.projection.load()


@dataclass(frozen=True)
class TensorRecord:
    values: Values | None  # This rank's shard. None for a gradient that is None.
    layout: Layout


Table = Mapping[str, TensorRecord]  # The keys are names in the plain model.


def in_memory(tensors: Mapping[str, Tensor | None]) -> Table:
    return {
        name: TensorRecord(None, Layout(()))
        if tensor is None
        else TensorRecord(InMemory(tensor), Layout(tuple(tensor.shape)))
        for name, tensor in tensors.items()
    }


@dataclass(frozen=True)
class Conditions:
    """The circumstances of a step. They decide the tolerance, and help to name a cause."""

    device: str = "unknown"
    gpu: str | None = None
    float32_flags: Mapping[str, str] = field(default_factory=dict)
    tf32: bool = False  # One of those flags applies to a layer of the model.
    broadcasts_buffers: bool = False  # DDP sends rank 0's to the others before a forward pass.
    sync_was_off: bool = False  # DDP's last forward pass ran with synchronisation turned off.
    has_sparse_embedding: bool = False
    memory_budget: float = 1.0
    # The next two fields cover every graph compiled so far, even one that was not used in training.
    backends: Sequence[str] = ()
    low_precision: str = ""  # Such as bf16.
    # The next three fields describe the graphs that ran in this step.
    drew_random: bool = False
    compiled_update: bool = False
    low_precision_update: bool = False  # The compiled optimizer has 16-bit values, as Muon does.
    seed: int = 0  # What torch was last seeded with.
    numpy_state: bytes = b""  # Dynamo turns draws from this generator into draws from torch's.
    # The remaining fields describe the communication between ranks.
    collectives: int = 0  # How many have run since the run began.
    exchanged_activations: bool = False  # Known only in a run with WatchExchanges.
    sent_activations: bool = False  # One rank sent activations to another, as in a pipeline.
    # Activations went through an all-to-all, as they do to reach experts.
    routed_activations: bool = False


# A key of a parameter group, with an index if it holds several numbers, as in ("betas", 0).
Hyperparameter = tuple[str, int | None]


@dataclass(frozen=True)
class OptimizerGroup:
    position: int  # Its index in the optimizer's `param_groups`.
    names: frozenset[str]  # This is empty if the optimizer holds flat shards, as under ZeRO.
    values: Mapping[Hyperparameter, float]


@dataclass(frozen=True)
class Hyperparameters:
    """The numbers in the optimizers' parameter groups during one step of a recipe."""

    # A compiled step cannot be watched, so its groups are read at several moments around it. For
    # any other step, all of the readings are the same.
    readings: Sequence[Sequence[OptimizerGroup]] = ()
    scheduler_steps: int | None = None  # The scheduler's `last_epoch`, if there is a scheduler.
    # This is True if a scheduler had computed other rates than the optimizer held in this step.
    differs_from_scheduler: bool = False


@dataclass(frozen=True)
class Step:
    """One optimizer step on one rank."""

    loss: float | None = None  # An early pipeline stage has none.
    gradients: Table = field(default_factory=dict)
    # The parameters that the step updated, with their values after it.
    weights: Table = field(default_factory=dict)
    # Every trainable parameter, with its value before the step.
    before: Table = field(default_factory=dict)
    buffers: Table = field(default_factory=dict)
    # An optimizer such as LBFGS evaluates its closure more than once.
    later_gradients: Sequence[Table] = ()
    closure_losses: Sequence[float | None] = ()
    backward_passes: int = 0  # How many have run since the run began.
    random_state: Sequence[bytes] = ()  # The state of each of torch's generators.
    conditions: Conditions = Conditions()
    # The gradients as `backward` left them, where they were changed or cleared before the step.
    # This also has those of parameters outside the models that the optimizers train.
    unclipped: Table = field(default_factory=dict)
    # The calls of compiled code since the step before. The last step also has those after it.
    calls: Mapping[str, Call] = field(default_factory=dict)
    epoch_ends: int = 0  # How many epochs have ended since the run began.
    hyperparameters: Hyperparameters = Hyperparameters()


@dataclass(frozen=True)
class Checkpoint:
    """The plain model's weights after loading a run's checkpoint, or why that failed."""

    step: int
    weights: Table
    problem: Remark | None = None


@dataclass(frozen=True)
class Recording:
    """Everything that the ranks of one run recorded."""

    # The index is [step - 1][rank]. Only steps that every rank recorded are included.
    steps: list[list[Step]] = field(default_factory=list)
    ranks: list[RankFacts] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)  # The root cause comes first.
    timed_out: bool = False
    # This includes the backend of a compile that failed.
    backends: list[str] = field(default_factory=list)
    events: frozenset[Event] = frozenset()
    # These lists have an entry for each rank.
    inspections: list[Inspection] = field(default_factory=list)
    compilations: list[Compilation] = field(default_factory=list)
    probes: list[list[Probe]] = field(default_factory=list)
    checkpoints: list[Checkpoint | None] = field(default_factory=list)
    saves: list[list[Save]] = field(default_factory=list)
    # The line at which the rank was ended, if it ran out of time after its first steps.
    stalled_at: list[str] = field(default_factory=list)
    compile_sites: list[CompileSites] = field(default_factory=list)
    times: list[Times] = field(default_factory=list)
    returned: list[Any] = field(default_factory=list)  # What a recipe's function returned.
    logs: dict[str, str] = field(default_factory=dict)  # Each key names the run and the rank.
    # The last output of each rank of a script that ended, without an error, before its first step.
    ended_early: list[Failure] = field(default_factory=list)
    # The compiler's environment variables that a script set after the check had imported Dynamo.
    late_variables: dict[str, str] = field(default_factory=dict)
    # Only a script's runs have the remaining fields. These five have an entry for each rank.
    training: list[Training] = field(default_factory=list)
    saved_files: list[list[SavedFile]] = field(default_factory=list)
    snapshots: list[list[Snapshot]] = field(default_factory=list)
    files_read: list[dict[str, str]] = field(default_factory=list)  # Each path has its line.
    sample_digests: list[SampleDigests] = field(default_factory=list)
    named_steps: list[list[NamedStep]] = field(default_factory=list)  # Indexed like `steps`.
    written: frozenset[str] = frozenset()  # The files that the run created or changed.
    seconds: float = 0.0
