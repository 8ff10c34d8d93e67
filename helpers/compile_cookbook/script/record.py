"""What a script's rank writes down at each optimizer step."""

from dataclasses import dataclass

from torch import Tensor

from ..files import safe_stem
from ..observe.store import Run, Step, Stored
from .models import Layout


@dataclass(frozen=True)
class ScriptStep(Step):
    """Tensors are this rank's own shards, of the optimizer that stepped and of no other."""

    before: dict[str, Stored]  # The weights before the step.
    layouts: dict[str, Layout]
    closure_losses: list[float | None]
    backward_passes: int  # Since the script began.
    random_state: list[Tensor]
    device: str
    gpu: str | None
    backends: list[str]  # Of every graph compiled so far, in training or not.
    low_precision: str  # Such as bf16, if some graph computes in it.
    tf32: bool
    drew_random: bool  # In a compiled graph.
    compiled_update: bool
    collectives: int  # Since the script began.
    # Hints for `faults`.
    leaves_autocast: bool
    memory_budget: float
    has_sparse_embedding: bool
    sync_was_off: bool  # In DDP's last forward pass.


def note_backend(run: Run, name: str) -> None:
    """At once, since the compilation may be the last thing that this rank does."""
    run.directory.mkdir(exist_ok=True)
    (run.directory / f"{safe_stem(name)}.backend").touch()


def backends_of(run: Run) -> list[str]:
    return sorted(path.stem for path in run.directory.glob("*.backend"))
