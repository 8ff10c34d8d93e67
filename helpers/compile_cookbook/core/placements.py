"""A script's stack, the places where compile could go in it, and what a rank timed."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Site:
    """A call in the user's code that leads to making a DDP wrapper or an optimizer."""

    file: str
    span: tuple[int, int, int, int]  # Its first line and column, and its last.
    has_torch: bool = True  # The name `torch` is known there.
    in_class: str = ""  # For Lightning: the place is this class's configure_model instead.


@dataclass(frozen=True)
class Target:
    """One model, as expressions that are valid at `site`."""

    site: Site
    models: tuple[str, ...]  # A LightningModule may have several networks.
    blocks: tuple[str, ...]  # Each gives a list of repeated blocks.
    block_names: str  # Such as "4 × Block".
    ddp_call: Site | None = None  # Where the script itself wraps it.
    has_side_effects: bool = False  # It has checkpointed blocks from transformers.


@dataclass(frozen=True)
class CompileSites:
    targets: tuple[Target, ...] = ()
    own_compiles: tuple[str, ...] = ()  # The file and line of each.
    shards: bool = False  # FSDP's hooks are in the model, under whatever framework.


@dataclass(frozen=True)
class Insertion:
    site: Site
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    """One way to compile a script. The script's own compile calls are off under it."""

    name: str
    insertions: tuple[Insertion, ...] = ()
    wrap: Literal["inside", "outside"] | None = None  # A torch.compile around a DDP call.
    ddp_calls: tuple[Site, ...] = ()
    backend: str = "inductor"


@dataclass
class Times:
    """Of one rank. A step lasts from the end of one optimizer step to the end of the next."""

    first_step: float = 0.0  # From making the optimizer.
    warm_up: list[float] = field(default_factory=list)
    compiled: list[float] = field(default_factory=list)  # One for each round.
    eager: list[float] = field(default_factory=list)
    peak_bytes: int = 0
