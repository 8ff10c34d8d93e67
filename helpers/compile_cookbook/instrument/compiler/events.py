"""This module turns Dynamo's messages about graph breaks and recompiles into our records."""

import linecache
import os
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from traceback import FrameSummary
from types import CodeType

import torch

from ...core.formats.results import GaveUp, GraphBreak, Recompile
from ...core.system.paths import is_library, portable
from .dynamo import Recompilation
from .fx_graph import CompiledGraph

_LINK = re.compile(r"please visit: (https://meta-pytorch\.github\.io/[\w./-]+)")


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _without_addresses(text: str) -> str:
    return portable(re.sub(r" at 0x[0-9a-f]+", "", text))


def _code_at(place: str) -> str:
    file, _, line = place.rpartition(":")
    return linecache.getline(file, int(line)).strip() if line.isdecimal() else ""


def _whole_path(place: str) -> str:
    """Restore the folders that Dynamo left out of a `file:line` because torch is in them too."""
    file, _, line = place.rpartition(":")
    candidates = [folder / file for folder in Path(torch.__file__).parents]
    # If the two share no folder, Dynamo also cuts off the first letter of the path.
    candidates += [Path("/", top.name[0] + file) for top in Path("/").iterdir()]
    return f"{next((path for path in candidates if os.path.isfile(path)), file)}:{line}"


def _guard(reason: str) -> str:
    """Shorten Dynamo's reason for a recompile to the guard that failed."""
    guard = re.sub(r"^\d+/\d+: | \(HINT: .*", "", _first_line(reason))
    guard = re.sub(r"(?<=# )[^\s(]+\.py:\d+(?= in )", lambda place: _whole_path(place[0]), guard)
    return portable(re.sub(" {3,}", "  ", guard))


def _place_of_guard(reason: str, defined_at: str) -> str:
    """Return the line that made Dynamo add the guard, or else the first line of the function."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', reason)
    if own := [":".join(frame) for frame in frames if not is_library(frame[0])]:
        return own[-1]
    commented = re.search(r"# (\S+\.py:\d+) in ", reason)
    return _whole_path(commented[1]) if commented else defined_at


def limit_hit(code: CodeType, limit: str, reason: str) -> GaveUp:
    where = portable(_place_of_guard(reason, f"{code.co_filename}:{code.co_firstlineno}"))
    return GaveUp(0, code.co_name, limit, _guard(reason).partition("  # ")[0].strip(), where)


def recompile(step: int, found: Recompilation) -> Recompile:
    place = _place_of_guard(found.reason, found.defined_at)
    if is_library(place.rpartition(":")[0]) and not is_library(found.defined_at.rpartition(":")[0]):
        place = found.defined_at
    guard, seconds = _guard(found.reason), round(found.seconds, 2)
    return Recompile(step, found.function, guard, portable(place), _code_at(place), seconds)


def _place_of_break(stack: Sequence[FrameSummary]) -> str:
    """Return the innermost line of the user's code, or else the innermost line of the stack."""
    own = [frame for frame in stack if not is_library(frame.filename)]
    own = own or [frame for frame in stack if "compile_cookbook/" not in frame.filename]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else "an unknown place"


def _per_step(
    stack: Sequence[FrameSummary],
    graphs: Sequence[CompiledGraph],
    calls_by_step: Sequence[Counter[CompiledGraph]],
) -> int | None:
    """Count the calls of the graphs that end at a break, or that resume after it.

    A break in a nested call also ends a graph of each caller. The function whose graphs run most
    often is the one closest to the break, so its count is the one to report.
    """
    if not (stack and calls_by_step):
        return None
    place, file, line = _place_of_break(stack), stack[-1].filename, stack[-1].lineno
    beside = [
        graph
        for graph in graphs
        if (graph.ends_at and _place_of_break(graph.ends_at) == place)
        or (graph.code.co_filename == file and graph.code.co_name.endswith(f"_at_{line}"))
    ]
    counts = (
        statistics.median_low(
            sum(calls[graph] for graph in beside if graph.code is code) for calls in calls_by_step
        )
        for code in {graph.code for graph in beside}
    )
    return max(counts, default=None)


@cache
def _parse(message: str) -> tuple[str, str, tuple[str, ...], str]:
    """Return the explanation, the title, the hints and the link that a break's message has."""
    explained, link = re.search(r"Explanation: (.+)", message), _LINK.search(message)
    title = re.search(r"(.+)\n\s*Explanation: ", message)
    hints = map(_without_addresses, re.findall(r"(?m)^\s*Hint: (.+)", message))
    return (
        _without_addresses(explained[1].strip() if explained else _first_line(message)),
        _without_addresses(title[1].strip()) if title else "",
        tuple(dict.fromkeys(hints)),
        link[1] if link else "",
    )


def graph_break(
    message: str,
    stack: Sequence[FrameSummary],
    left_eager: str | None,
    graphs: Sequence[CompiledGraph],
    calls_by_step: Sequence[Counter[CompiledGraph]],
) -> GraphBreak:
    (reason, kind, hints, link), place = _parse(message), _place_of_break(stack)
    per_step = _per_step(stack, graphs, calls_by_step)
    return GraphBreak(
        reason, portable(place), left_eager, kind, _code_at(place), hints, link, per_step
    )
