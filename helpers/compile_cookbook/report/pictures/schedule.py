"""A pipeline's passes in logical time, which follows from their order and their dependencies."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.formats.outline import PassKind, PipelinePass
from ...core.formats.results import ResultData
from .drawing import (
    BLUE,
    GREEN,
    GREY,
    LEFT,
    PURPLE,
    RIGHT,
    SMALL,
    Drawing,
    drawing,
    numbered,
    rectangle,
    shorten,
    small,
    text,
    tinted,
    width_of,
)

_HEIGHT, _MOST_ROWS, _MOST_BANDS, _UNITS_IN_A_BAND = 24, 8, 4, 36
_LOOKS: dict[PassKind, tuple[str, str]] = {
    "forward": (BLUE, "forward"),
    "backward": (GREEN, "backward"),
    "backward_input": (GREEN, "backward (input)"),
    "backward_weight": (PURPLE, "backward (weights)"),
}
Order = tuple[PipelinePass, ...]
# This is a direction, a stage, a micro-batch, and how often that pass has run before in the step.
_Key = tuple[str, int, int, int]


@dataclass(frozen=True)
class Slot:
    ran: PipelinePass
    start: int
    end: int


def legend(results: Sequence[ResultData]) -> str:
    words = (
        "Each box is one pass of the numbered micro-batch in the last step, and a gap is a bubble, "
        "in which the rank waits for another stage. The order is the recorded one, but the widths "
        "are not measured: a whole backward pass is drawn twice as wide as a forward pass."
    )
    if any(len(_stages(facts.pipeline_passes)) > 1 for one in results for facts in one.ranks):
        words += " A rank's later stage has the stronger colour."
    return words


def _stages(order: Sequence[PipelinePass]) -> list[int]:
    return sorted({one.stage for one in order})


def _keys(order: Order) -> list[_Key]:
    seen, keys = Counter[tuple[str, int, int]](), []
    for one in order:
        name = (one.kind.removesuffix("_input"), one.stage, one.micro_batch)
        keys.append((*name, seen[name]))
        seen[name] += 1
    return keys


def lay_out(orders: Sequence[Order]) -> list[list[Slot]]:
    """Start each pass as soon as its rank is free and the neighbouring stage has sent its input."""
    keys = [_keys(order) for order in orders]
    recorded, ends = {key for row in keys for key in row}, dict[_Key, int]()
    rows: list[list[Slot]] = [[] for _ in orders]

    def needs(row: int) -> _Key | None:
        direction, stage, micro_batch, repeat = keys[row][len(rows[row])]
        neighbour = {"forward": stage - 1, "backward": stage + 1}.get(direction, -1)
        key = (direction, neighbour, micro_batch, repeat)
        return key if key in recorded else None

    while waiting := [row for row, order in enumerate(orders) if len(rows[row]) < len(order)]:
        ready = [row for row in waiting if (key := needs(row)) is None or key in ends]
        # No rank is ready only if the ranks' records are from different steps, after a failure.
        for row in ready or waiting[:1]:
            slots, needed = rows[row], needs(row)
            ran = orders[row][len(slots)]
            start = max(slots[-1].end if slots else 0, ends.get(needed, 0) if needed else 0)
            end = ends[keys[row][len(slots)]] = start + (2 if ran.kind == "backward" else 1)
            slots.append(Slot(ran, start, end))
    return rows


def draw(result: ResultData) -> Drawing:
    ranks_of: dict[Order, list[int]] = {}
    for rank, facts in enumerate(result.ranks):
        if facts.pipeline_passes:
            ranks_of.setdefault(tuple(facts.pipeline_passes), []).append(rank)
    if not ranks_of:
        return Drawing(notes=["This run recorded no pipeline schedule to draw."])
    rows = list(zip(ranks_of.values(), lay_out(list(ranks_of)), strict=True))
    if sum(len(ranks) for ranks, _ in rows) <= _MOST_ROWS:  # Otherwise equal ranks share a row.
        rows = [([rank], slots) for ranks, slots in rows for rank in ranks]
        rows.sort(key=lambda row: row[0])
    total = max(slots[-1].end for _, slots in rows)
    bands = min(_MOST_BANDS, math.ceil(total / _UNITS_IN_A_BAND))
    units = math.ceil(total / bands)
    parts, y = [], 0.0
    for first in range(0, total, units):
        for ranks, slots in rows:
            heading = _heading(ranks, slots) + (", continued" if first else "")
            parts.append(small(LEFT, y + 12, shorten(heading, RIGHT - LEFT, SMALL)))
            parts += _draw_row(slots, range(first, first + units), y + 17)
            y += _HEIGHT + 20
        y += 8
    x = float(LEFT)
    kinds = {slot.ran.kind for _, slots in rows for slot in slots}
    for colour, name in (look for kind, look in _LOOKS.items() if kind in kinds):
        if x + 15 + width_of(name, SMALL) > RIGHT:
            x, y = LEFT, y + 17
        parts += [rectangle(x, y, 11, 11, tinted(colour, 0.3), 2), small(x + 15, y + 10, name)]
        x += width_of(name, SMALL) + 24
    described = (
        f"{_heading(ranks, slots)} runs {len(slots)} passes, and waits for "
        f"{total - sum(slot.end - slot.start for slot in slots)} of {total} units of logical time."
        for ranks, slots in rows
    )
    return drawing(parts, y + 13, f"A pipeline schedule. {' '.join(described)}", [])


def _heading(ranks: list[int], slots: list[Slot]) -> str:
    stages = _stages([slot.ran for slot in slots])
    return f"{numbered('Rank', ranks)} ({numbered('stage', stages)})"


def _draw_row(slots: list[Slot], band: range, top: float) -> list[str]:
    unit, stages = (RIGHT - LEFT) / len(band), _stages([slot.ran for slot in slots])
    track = f'fill="{GREY}" fill-opacity=".1"'
    parts, numbers = [rectangle(LEFT, top, RIGHT - LEFT, _HEIGHT, track, 2)], []
    for slot in slots:
        start, end = max(slot.start, band.start), min(slot.end, band.stop)
        if start < end:
            left, width = LEFT + unit * (start - band.start), unit * (end - start)
            strength = 0.2 + 0.35 * stages.index(slot.ran.stage) / max(1, len(stages) - 1)
            style = tinted(_LOOKS[slot.ran.kind][0], round(strength, 2))
            parts.append(rectangle(left + 0.5, top, max(0.5, width - 1), _HEIGHT, style, 2))
            if width_of(number := str(slot.ran.micro_batch), SMALL) < width:
                numbers.append(text(left + width / 2, top + 16, number, "middle"))
    return [*parts, f'<g font-size="{SMALL:g}">{"".join(numbers)}</g>']
