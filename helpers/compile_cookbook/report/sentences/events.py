"""Plain words and our fixes for the common kinds of graph break and recompile."""

import re
from typing import NamedTuple

from ...core.formats.results import GraphBreak, Recompile


class Known(NamedTuple):
    pattern: str
    why: str
    fix: str = ""
    page: str = ""


_BREAKS_PAGE = "notebooks/training/graph_breaks.ipynb"
_RECOMPILES_PAGE = "notebooks/speed/recompiles.ipynb"

READS_A_VALUE = Known(
    r"Tensor\.(item|tolist)|Data dependent operator|_local_scalar_dense",
    "The code turns a tensor into a Python number, which is not known while the graph is recorded.",
    "Return the value as a tensor, and call .item() or .tolist() on it outside the compiled code.",
    _BREAKS_PAGE,
)
SHAPE_FROM_VALUES = Known(
    r"Dynamic shape operator|output shape depends on input",
    "The shape of this result depends on the values in a tensor.",
    "Keep the shape fixed, for example by using torch.where in place of selecting elements.",
)
_BREAKS = (
    READS_A_VALUE,
    SHAPE_FROM_VALUES,
    Known(
        r"[Dd]ata-dependent (branching|assertion)",
        "The code branches on a tensor's value, which is not known while the graph is recorded.",
        "Compute both sides and choose with torch.where, or move the test to the training loop.",
        _BREAKS_PAGE,
    ),
    Known(
        r"`print`|logging\.Logger",
        "The code prints or logs, and a graph cannot do that.",
        "Keep the tensor, and print it in the training loop.",
        _BREAKS_PAGE,
    ),
    Known(
        r"async_op=True",
        "A graph cannot hold the handle that a collective returns with async_op=True.",
        "Leave out async_op=True.",
        _BREAKS_PAGE,
    ),
    Known(
        r"\.disable\b",
        "The code calls a function that is marked with torch.compiler.disable, as FSDP2's hooks "
        "are. Such a break is usually intended.",
    ),
    Known(
        r"Tensor\.backward",
        "The compiled function calls backward(), which runs outside the graph.",
        "Compile the forward pass only. Its backward pass is then compiled too.",
    ),
    Known(
        r"does not know how to trace the builtin|C/C\+\+ Python extension",
        "The code calls a function that is not written in Python, so Dynamo cannot look into it.",
        "Move the call out of the compiled code. If it is a kernel, make it a custom operator.",
        _BREAKS_PAGE,
    ),
)

CHANGING_SHAPE = Known(
    r"size mismatch|stride mismatch|\.size\(\)\[",
    "An input had another shape than before.",
    "By default, the new graph accepts any size in that dimension. To avoid the recompile, keep "
    "the shape fixed, or call torch._dynamo.mark_dynamic(tensor, dim) before the first step.",
    "notebooks/training/variable_length.ipynb",
)
_RECOMPILES = (
    CHANGING_SHAPE,
    Known(
        r"grad_mode|\.training\b|requires_grad mismatch",
        "The model switched between training and evaluation, or what it trains has changed.",
        "Nothing needs to change if this happens once. Both graphs are kept.",
        _RECOMPILES_PAGE,
    ),
    Known(
        r"\['lr'\]",
        "The learning rate is a Python number, and it changed.",
        "Give the optimizer its learning rate as a tensor.",
        "notebooks/training/optimizers.ipynb",
    ),
    Known(
        r"^(?!len\().* == -?\d",
        "A Python number that the graph treats as a constant has changed.",
        "Keep the number in a tensor, or move it out of the compiled code.",
        _RECOMPILES_PAGE,
    ),
)


def about_break(found: GraphBreak) -> Known | None:
    text = f"{found.kind} {found.reason}"
    return next((known for known in _BREAKS if re.search(known.pattern, text)), None)


def guard_of(found: Recompile) -> str:
    """Return the guard without the comment that names its line."""
    return found.reason.partition("  # ")[0].strip()


def about_recompile(found: Recompile) -> Known | None:
    return next((one for one in _RECOMPILES if re.search(one.pattern, guard_of(found))), None)


def function_name(name: str) -> str:
    """Dynamo gives a name of its own to the part of a function that follows a graph break."""
    return re.sub(r"^(torch_dynamo_resume_in_)+|(_at_\d+)+$", "", name)
