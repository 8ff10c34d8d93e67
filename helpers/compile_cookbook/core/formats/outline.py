"""What a rank records for the pictures: its nested modules, its mesh and its pipeline passes."""

from dataclasses import dataclass, field
from typing import Literal

Compiled = Literal["all", "part", "none"]
# A zero-bubble schedule splits a backward pass into "backward_input" and "backward_weight".
PassKind = Literal["forward", "backward", "backward_input", "backward_weight"]


@dataclass(frozen=True)
class Box:
    """A wrapper, a module, or several neighbouring modules that were treated alike."""

    title: str
    count: int = 1  # The number of identical neighbours that the box stands for.
    # How many of its parameters went through compiled graphs. It is "none" for a box that only
    # contains the compiled part.
    compiled: Compiled = "none"
    compile_requested: bool = False  # torch.compile was applied to this very module.
    fully_shard: bool = False
    # The share of the weights that this rank holds. It is set on the outermost box whose weights
    # are all divided in the same way.
    held_share: float | None = None
    breaks: int = 0  # The graph breaks in the code of this box's class.
    stage: int | None = None  # The pipeline stage. It is set only on an outermost box.
    children: list["Box"] = field(default_factory=list)


@dataclass(frozen=True)
class Mesh:
    names: list[str]  # This is empty if the dimensions have no names.
    shape: list[int]
    ranks: list[int]  # The last dimension varies fastest.


@dataclass(frozen=True)
class PipelinePass:
    kind: PassKind
    stage: int
    micro_batch: int
