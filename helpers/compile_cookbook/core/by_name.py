"""A record of a step that can be compared with that of a run which is sharded in any other way."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .recording import Table


FORCED_NORM = 1e-4


class Clipping(Enum):
    """How a run that applies no updates treats the script's calls of `clip_grad_norm_`."""

    OFF = auto()  # Clipping would hide a gradient that is wrong by a factor.
    AS_WRITTEN = auto()
    FORCED = auto()  # The limit is `FORCED_NORM`, which shows what the norm is taken over.


def clipping_in(round_number: int) -> Clipping:
    return {2: Clipping.AS_WRITTEN, 3: Clipping.FORCED}.get(round_number, Clipping.OFF)


@dataclass(frozen=True)
class Part:
    """A random projection of one rank's shard. The projections of all shards add up to one of the
    whole tensor."""

    shape: tuple[int, ...]  # The shape of the whole tensor.
    shard: object  # Ranks that hold the same elements have equal values here.
    stage: int | None
    eps: float  # The machine epsilon of the tensor's dtype.
    numbers: bytes  # They are in float64.


@dataclass(frozen=True)
class Noise:
    digest: str
    has_own_generator: bool


@dataclass
class Operations:
    """What a rank's training code did in one step. It is known only in a run with `HoldChance`."""

    # For each mean that led to a scalar, this has the number of terms in each micro-batch. The key
    # is the line, and the position of the mean among those of its micro-batch.
    counts: dict[tuple[str, int], list[float]] = field(default_factory=dict)
    constant_divisors: set[float] = field(default_factory=set)
    sum_line: str = ""  # The last line that summed terms into a scalar.
    gather_line: str = ""  # The last line that gathered activations from other ranks.
    all_reduce_line: str = ""  # The last line that all-reduced a tensor outside a backward pass.
    clip_line: str = ""
    # This has each draw of noise for the samples of a batch, under its line.
    noise: dict[str, Noise] = field(default_factory=dict)
    takes_rows: bool = False  # The code took only some of the rows of a batch.
    dropout_rates: set[float] = field(default_factory=set)
    held: set[str] = field(default_factory=set)  # What was held equal, such as "dropout".
    low_precision: bool = False
    input_rows: list[str] = field(default_factory=list)  # A digest of each row that a model got.
    input_shapes: set[tuple[int, ...]] = field(default_factory=set)  # The shapes of those rows.
    # The sum of squares of each module's outputs and their number, in the order that they ended.
    outputs: dict[str, tuple[float, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class NamedStep:
    """One optimizer step on one rank."""

    loss: float | None
    state: dict[str, Part]  # The parameters and buffers that the step was computed from.
    gradients: dict[str, Part]
    after: dict[str, Part]  # The parameters that the step updated, with their values after it.
    gradient_norm: float  # The norm of this rank's own part of the gradient.
    optimizers: tuple[str, ...]  # The names of their classes.
    options: dict[tuple[str, str], float]  # The keys are like ("head.weight", "weight_decay").
    took_gradients: bool  # The optimizer got the gradients of another run.
    fetched: int  # How many batches the first of the training passes had given.
    operations: Operations
    torch_version: str
    gpu: str | None  # The name of the GPU that has the weights, or None if they are on the CPU.


@dataclass(frozen=True)
class KeptStep:
    """The tensors of a step in full, for another run to take."""

    before: Table
    gradients: Table
    after: Table


# A digest of each sample, indexed by [training pass][batch]. A batch that could not be stored has
# none.
SampleDigests = list[list[tuple[str, ...]]]
