"""What a script's ranks record about their loaders, their optimizers and their checkpoints."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class WorkerDraw:
    """A random number generator that a loader's worker drew from while it made its first batch."""

    worker: int
    generator: str  # Its description, such as "NumPy's global generator".
    states: str  # A digest of its state before and after that batch.


@dataclass(frozen=True)
class LoaderPass:
    """One pass over a `DataLoader`. A rank numbers its passes in the order that they begin."""

    dataset: int  # Passes over the same dataset have the same number here.
    where: str
    fetched: tuple[int, ...]  # How many batches it had given by the end of each optimizer step.
    is_batched: bool  # The loader joins single samples into batches.
    trains: bool = False  # An optimizer stepped between two of its batches.
    # These are the first indices that its sampler gave, if that sampler is one that shuffles.
    shuffled_indices: tuple[int, ...] = ()
    length: int = 0  # The number of batches in the whole pass, if that is known.
    workers: int = 0
    first_batches: tuple[str, ...] = ()  # Digests, which are taken only of a stream with workers.
    draws: tuple[WorkerDraw, ...] = ()


@dataclass(frozen=True)
class Untied:
    names: tuple[str, str]
    where: str  # The line that tied them.


@dataclass(frozen=True)
class Swallowed:
    """The weights that an optimizer updates in 16 bits, and how many of them it cannot move."""

    dtype: str = ""
    still: float = 0.0  # The estimated number of elements that got gradients and never changed.
    trained: float = 0.0  # The estimated number of elements, of any type, that got gradients.


@dataclass(frozen=True)
class SavedFile:
    path: str  # It is absolute, or empty if the script saved to a buffer.
    where: str
    step: int  # The number of optimizer steps that had been taken.


@dataclass(frozen=True)
class Training:
    """What one rank of a script's eager run had observed by its last step."""

    passes: tuple[LoaderPass, ...] = ()
    # For each step, this has the learning rate of each parameter group, under the name of the
    # group's first parameter. It is empty for a step that followed no backward pass.
    rates: tuple[dict[str, float], ...] = ()
    # For each step, this has the counters of each scheduler, with keys like "StepLR.last_epoch".
    schedulers: tuple[dict[str, float], ...] = ()
    step_line: str = ""
    untied: tuple[Untied, ...] = ()
    never_cleared: tuple[str, ...] = ()
    swallowed: Swallowed = Swallowed()


@dataclass(frozen=True)
class Rounds:
    """Which batches belong to which optimizer step, in the first steps of a run.

    A round is the batches that lead to one step, or to one step of each optimizer.
    """

    passes: tuple[tuple[int, ...], ...]  # For each rank, the passes that give the batches.
    strides: tuple[int, ...]  # For each of those passes, the number of batches in a round.
    of_step: tuple[int, ...]  # The round of each step, from 0. It is -1 before the first batch.

    @property
    def count(self) -> int:
        return 1 + self.of_step[-1]


StatePart = Literal["weights", "optimizer", "average"]


@dataclass(frozen=True)
class SampledTensor:
    part: StatePart
    name: str
    shape: tuple[int, ...]
    numbers: bytes  # A few evenly spaced elements, in float64.
    # For a copy of a weight, this says whether training changes it. It is None if that is unknown.
    is_moving: bool | None = None


@dataclass(frozen=True)
class Snapshot:
    """Everything on one rank that a script must restore in order to resume."""

    after_step: int  # This is 0 for the snapshot from before a run's first update.
    tensors: tuple[SampledTensor, ...]
    scalers: tuple[tuple[float, int], ...]  # The scale of each, and its steps since that changed.
    # The remaining fields are set only in a snapshot that is taken just before an optimizer steps.
    rates: tuple[float, ...] | None = None
    # This says how far each scheduler has got: its count, or the rates that it will give next.
    positions: dict[str, tuple[float, ...]] = field(default_factory=dict)
    loss: float | None = None
