"""What a script's rank notices beside the tensors of its steps, for warnings and for causes."""

from dataclasses import dataclass, field
from typing import Literal

from .formats.results import GaveUp
from .stacks import Stack


@dataclass(frozen=True)
class Miss:
    """Parameters that were passed over, since a wrapper's prefix was in only one of two names."""

    prefix: str
    where: str
    name: str  # One of them.
    count: int


@dataclass(frozen=True)
class Names:
    """What became of copies and loads that go by name."""

    prefix: str = ""  # One that the script was shown, and where.
    where: str = ""
    moved: int = 0  # Copies of a parameter that changed during training.
    still: int = 0
    loaded: frozenset[str] = frozenset()  # Parameters that began with a state dict's values.
    passed_over: bool = False  # A state dict had other values for a parameter.
    strips_prefix: bool = False  # The script loaded a tensor whose key had one.
    missed_load: Miss | None = None


@dataclass(frozen=True)
class Inspection:
    """Of the run without compile, at its last step."""

    batches: tuple[str, ...] = ()  # A digest of each step's inputs. Empty where none was seen.
    first_input: str = ""  # Of the first forward pass alone.
    random_forward: bool = False
    data_ranks: frozenset[int] = frozenset()  # Empty if no wrapper names them.
    frozen: dict[str, int] = field(default_factory=dict)  # Sizes, of those that training calls.
    never_updated: tuple[str, ...] = ()
    stale_tensors: int = 0  # That an optimizer holds, and that no module or gradient reaches.
    uninitialised: tuple[str, ...] = ()
    names: Names = Names()
    places: dict[str, str] = field(default_factory=dict)  # The file and line of each module.


@dataclass(frozen=True)
class LateHook:
    module: str
    where: str  # Of its function.


@dataclass(frozen=True)
class Compilation:
    """Of a compiled run, at its last step."""

    sizes: dict[str, int] = field(default_factory=dict)  # Of the parameters in training.
    compiled: frozenset[str] = frozenset()
    vocabulary: frozenset[str] = frozenset()  # The embeddings and their head.
    limits: tuple[GaveUp, ...] = ()  # Every recompile limit that was hit.
    late_hooks: tuple[LateHook, ...] = ()
    out_of_time: bool = False  # The watch ended for that reason.
    stack: Stack = Stack.NONE
    blocks: str = ""  # An expression for the model's first repeated blocks.


@dataclass(frozen=True)
class Probe:
    """A tensor that entered or left a module, or the gradient of one."""

    module: str
    side: Literal["input", "output"]
    position: int
    backward: bool
    projection: bytes
