"""The places where torch.compile could go in a script, and the step times of a rank."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Site:
    """A call in the user's code that leads to making a DDP wrapper or an optimizer."""

    file: str
    # The line and column where the call starts, and then where it ends.
    span: tuple[int, int, int, int]
    has_torch: bool = True  # The name `torch` is known there.
    # If this names a LightningModule, the place is its configure_model method and not the call.
    in_class: str = ""


@dataclass(frozen=True)
class Target:
    """One model, as expressions that are valid at `site`."""

    site: Site
    models: tuple[str, ...]  # A LightningModule may have several networks.
    blocks: tuple[str, ...]  # Each gives a list of repeated blocks.
    block_names: str  # Such as "4 × Block".
    ddp_call: Site | None = None  # Where the script itself wraps it.
    # The model has transformers blocks with activation checkpointing.
    has_side_effects: bool = False


@dataclass(frozen=True)
class CompileSites:
    targets: tuple[Target, ...] = ()
    # The file and line of each compile call that the script already has.
    own_compiles: tuple[str, ...] = ()
    shards: bool = False  # FSDP's hooks are in the model, under whatever framework.


@dataclass(frozen=True)
class Insertion:
    site: Site
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    """One way to compile a script. The script's own compile calls are disabled while it applies."""

    name: str
    insertions: tuple[Insertion, ...] = ()
    wrap: Literal["inside", "outside"] | None = None  # A torch.compile around a DDP call.
    ddp_calls: tuple[Site, ...] = ()
    backend: str = "inductor"


@dataclass
class Times:
    """The step times of one rank, in seconds.

    A step lasts from the end of one optimizer step to the end of the next.
    """

    first_step: float = 0.0  # This is measured from the creation of the optimizer.
    warm_up: list[float] = field(default_factory=list)
    compiled: list[float] = field(default_factory=list)  # One for each round.
    eager: list[float] = field(default_factory=list)
    peak_bytes: int = 0
