"""What the ranks tell `advise`: the lines of a script that it could change, and the step times."""

from dataclasses import dataclass, field

from .formats.advice import Breakdown


@dataclass(frozen=True, order=True)
class Site:
    """A call or a statement in the user's code."""

    file: str
    # The line and column where it starts, and then where it ends.
    span: tuple[int, int, int, int]


@dataclass(frozen=True, order=True)
class Blocks:
    path: str  # An expression that gives a list of repeated blocks.
    kind: str  # The name of their class.
    count: int


@dataclass(frozen=True)
class Target:
    """One trained model, and the statement that builds it."""

    site: Site
    # The expression that holds the model after that statement. If it is empty, the script never
    # gives the model a name, and `site` is the call that builds it.
    name: str
    kind: str  # The name of the model's class.
    blocks: tuple[Blocks, ...] = ()
    # For a LightningModule these are its networks, and the place is its configure_model method.
    networks: tuple[str, ...] = ()
    # The model has transformers blocks with activation checkpointing.
    has_side_effects: bool = False
    has_sdpa: bool = False  # It is a transformers model whose attention is set to "sdpa".


@dataclass(frozen=True)
class OwnCompile:
    """A call of torch.compile that the script already makes."""

    site: Site
    is_direct: bool  # Otherwise a framework made the call, somewhere below `site`.


@dataclass(frozen=True)
class DdpUse:
    site: Site | None  # It is None if a framework calls DDP.
    gradient_bytes: int
    bucket_bytes: int
    has_views: bool


@dataclass(frozen=True)
class OptimizerUse:
    site: Site | None  # The innermost call of the user's code that led to making it.
    kind: str  # The name of its class.
    is_fused: bool
    can_be_fused: bool
    step: Site | None  # The innermost call of the user's code that led to its step.


@dataclass(frozen=True)
class CompileSites:
    targets: tuple[Target, ...] = ()
    own_compiles: tuple[OwnCompile, ...] = ()
    shards: bool = False  # FSDP's hooks are in the model, under whatever framework.
    wrappers: tuple[DdpUse, ...] = ()
    optimizers: tuple[OptimizerUse, ...] = ()
    # These two are the user's calls that were in progress, with the innermost first.
    during_backward: tuple[Site, ...] = ()
    during_step: tuple[Site, ...] = ()
    files: tuple[str, ...] = ()  # The user's files that took part in building or training.


@dataclass
class Times:
    """The step times of one rank, in seconds.

    A step lasts from the end of one optimizer step to the end of the next.
    """

    first_step: float = 0.0  # This is measured from the creation of the optimizer.
    steps: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    breakdown: Breakdown | None = None
    loader_workers: int = 0
    rate_changes: bool = False  # The learning rate is a Python number that changes.
    # On a GPU, launching the compiled code took nearly as long as running it.
    waits_for_launches: bool = False
