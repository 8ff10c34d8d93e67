"""What a rank records besides tensors. Warnings and the search for a cause use it."""

from dataclasses import dataclass, field
from typing import Literal

from .formats.results import GaveUp
from .stacks import Stack


@dataclass(frozen=True)
class Miss:
    """Parameters that a load skipped, because the model and the state dict differ by a prefix.

    A wrapper adds such a prefix to every name: `_orig_mod.` for torch.compile, `module.` for DDP.
    """

    prefix: str
    where: str
    name: str  # The name of one of the skipped parameters.
    count: int


@dataclass(frozen=True)
class Names:
    """The effect of the loads and copies in which a script looks parameters up by name."""

    # A wrapper's prefix that the script saw in a name. `where` is the line that saw it.
    prefix: str = ""
    where: str = ""
    moved: int = 0  # How many copies of parameters, such as an EMA's, changed during training.
    still: int = 0  # How many such copies never changed.
    loaded: frozenset[str] = frozenset()  # Parameters that began with a state dict's values.
    passed_over: bool = False  # A state dict had other values for a parameter.
    strips_prefix: bool = False  # The script loaded a tensor whose key had a prefix.
    missed_load: Miss | None = None


@dataclass(frozen=True)
class Inspection:
    """What one rank of the eager run had observed by its last step."""

    batches: tuple[str, ...] = ()  # A digest of each step's inputs. Empty where none was seen.
    first_input: str = ""  # A digest of the inputs of the first forward pass only.
    random_forward: bool = False
    # The data-parallel ranks. It is empty if no wrapper says which they are.
    data_ranks: frozenset[int] = frozenset()
    # The number of elements of each frozen parameter that training uses.
    frozen: dict[str, int] = field(default_factory=dict)
    never_updated: tuple[str, ...] = ()
    # How many tensors an optimizer holds that belong to no module and get no gradient.
    stale_tensors: int = 0
    uninitialised: tuple[str, ...] = ()
    names: Names = Names()
    places: dict[str, str] = field(default_factory=dict)  # The file and line of each module.


@dataclass(frozen=True)
class LateHook:
    """A module hook that was registered too late for compiled code to be sure to run it."""

    module: str
    where: str  # The file and line of the hook's function.


@dataclass(frozen=True)
class Compilation:
    """What one rank of a compiled run had compiled by its last step."""

    # The number of elements of each parameter that is being trained.
    sizes: dict[str, int] = field(default_factory=dict)
    compiled: frozenset[str] = frozenset()
    # The parameters of the embeddings and of the output head.
    vocabulary: frozenset[str] = frozenset()
    limits: tuple[GaveUp, ...] = ()  # Every recompile limit that was hit.
    late_hooks: tuple[LateHook, ...] = ()
    out_of_time: bool = False  # The check ran out of time while it was watching for recompiles.
    stack: Stack = Stack.NONE
    blocks: str = ""  # An expression for the model's first repeated blocks.
    last_graph_step: int = 0  # The last step in which a graph was compiled.


@dataclass(frozen=True)
class Summary:
    """A tensor in at most 1,024 numbers: its elements, a sample of them or a random projection."""

    shape: tuple[int, ...]
    eps: float  # The machine epsilon of the tensor's dtype. It is 0 for integers and booleans.
    numbers: bytes  # They are in float64. An element that is not finite counts as 0 in them.
    not_finite: int  # How many elements are NaN or infinite.


@dataclass(frozen=True)
class Call:
    """One call of a function or module that went through torch.compile, in either mode."""

    site: str  # What was called, and from which line.
    inputs: tuple[Summary, ...]
    outputs: dict[str, Summary]
    changes: dict[str, tuple[Summary, Summary]]  # The tensors that it changed, before and after.
    is_training: bool  # It ran in training mode, and returned something that requires a gradient.
    drew_torch_random: bool
    drew_numpy_random: bool
    is_discrete: bool  # Its graphs have an operation, such as argmax, that rounding can flip.
    smooth_outputs: frozenset[str] = frozenset()  # These do not depend on such an operation.
    watched: frozenset[str] = frozenset()  # It could have changed these tensors.
    in_optimizer: bool = False


AFTER_THE_LAST_STEP = ", after the last step"  # This ends the keys of the calls that follow it.


@dataclass(frozen=True)
class Save:
    """A state dict that a script saved."""

    file: str  # It is empty if the script saved to a buffer.
    where: str
    keys: int
    prefixed: tuple[str, ...]  # The keys that the plain model lacks, because of a wrapper's prefix.


@dataclass(frozen=True)
class Reach:
    """How far a script is followed past its first steps. Both fields count the steps of a rank's
    busiest optimizer."""

    last_step: int
    first_epoch_end: int  # The first epoch is cut short after this step.


OUTSIDE_THE_MODEL = " outside the model"  # This follows the class name of a module such as a loss.


@dataclass(frozen=True)
class Probe:
    """A tensor that entered or left a module, or the gradient of one."""

    module: str
    side: Literal["input", "output"]
    position: int
    backward: bool
    projection: bytes
