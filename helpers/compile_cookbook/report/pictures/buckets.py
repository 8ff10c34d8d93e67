"""The model cut into DDPOptimizer's pieces, beside the buckets that DDP all-reduced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...core.formats.results import Bucket, RankFacts, ResultData
from ..sentences.verdict import count
from .drawing import (
    ACCENT,
    BLUE,
    GREY,
    LEFT,
    LINE,
    NORMAL,
    RIGHT,
    SMALL,
    Drawing,
    cut_off,
    drawing,
    percent,
    rectangle,
    shorten,
    small,
    text,
    tinted,
)
from .nesting import walk

_WIDTH, _HEIGHT, _GAP, _TOP = 158, 54, 6, 38
_MOST_ROWS, _MOST_IN_A_ROW = 7, 5
_UNNAMED = "?"  # A graph can take a tensor that is not one of the model's parameters.


@dataclass(frozen=True)
class _Cell:
    title: str
    lines: list[str]
    colour: str


def legend(results: Sequence[ResultData]) -> str:
    return (
        "The forward pass runs down the compiled pieces (orange), and the backward pass runs up. "
        "An arrow leaves a piece where its backward pass ends, and points to the buckets of "
        "gradients (blue) that DDP can start to all-reduce at that moment. DDP fills its buckets "
        "in the order in which gradients become ready, so their ranges of layers can overlap."
    )


def draw(result: ResultData) -> Drawing:
    facts = next((facts for facts in result.ranks if facts.splits or facts.ddp_buckets), None)
    if not facts:
        return Drawing(notes=["This run recorded no DDP buckets to draw."])
    # A graph that was recompiled has the same pieces again.
    splits = {repr(split): split for split in facts.splits}.values()
    pieces = [piece for split in splits for piece in reversed(split)]
    order = _forward_order(facts, pieces)
    buckets = facts.ddp_buckets[::-1]
    left = [_cell(f"Piece {piece.index}", [piece], order, ACCENT) for piece in pieces]
    starts, notes = _starts(facts, pieces), []
    if starts is None:
        column = _fewer(left, pieces, order) if pieces else [_whole(facts, order)]
        rows = [(column, _bucket_cells(buckets, order, _MOST_ROWS))]
        notes.append(
            "These pieces do not make up the whole backward pass, so the picture does not show "
            "where each all-reduce can start."
            if buckets
            else "DDP's own buckets were not recorded. Its Python reducer, for example, has none."
        )
    else:
        left = left or [_whole(facts, order)]
        ready = [[one for one in buckets if starts[one.index] == row] for row in range(len(left))]
        if len(left) > _MOST_ROWS:
            middle = slice(_MOST_ROWS // 2, -(_MOST_ROWS // 2))
            ready[middle] = [[one for row in ready[middle] for one in row]]
            left = _fewer(left, pieces, order)
        most = _MOST_IN_A_ROW if len(left) < 3 else 2
        rows = [
            ([piece], _bucket_cells(row, order, most))
            for piece, row in zip(left, ready, strict=True)
        ]
        if len(left) == 1:
            notes.append("No all-reduce can start until the whole compiled backward pass is over.")
    parts, bottom = _draw_rows(rows, with_arrows=starts is not None)
    cut = f"cut the model into {len(pieces)} pieces" if len(pieces) > 1 else "did not cut the model"
    description = f"DDPOptimizer {cut}, and DDP all-reduced {count(len(buckets), 'bucket')}."
    if starts:
        early = sum(row > 0 for row in starts.values())
        description += f" {early} of them can start before the backward pass is over."
    return drawing(parts, bottom, description, notes)


def _forward_order(facts: RankFacts, pieces: list[Bucket]) -> dict[str, int]:
    """Number the parameters as the graphs use them, or else as the model declares them."""
    # DDPOptimizer walks the graph backwards, so a piece lists its last parameter first.
    traced = [name for piece in pieces for name in reversed(piece.parameters)]
    reduced = [name for bucket in facts.ddp_buckets for name in bucket.parameters]
    declared = [] if set(reduced) <= set(traced) else facts.parameter_order
    names = dict.fromkeys([*declared, *traced, *reversed(reduced)])
    return {name: position for position, name in enumerate(names)}


def _starts(facts: RankFacts, pieces: list[Bucket]) -> dict[int, int] | None:
    """Map each bucket to the piece after whose backward pass its all-reduce can start.

    Return None if the run does not tell, as when part of the model ran eagerly.
    """
    if not facts.ddp_buckets:
        return None
    if not pieces:
        requests = sum(box.count for box in walk(facts.outline) if box.compile_requested)
        is_one_graph = facts.graphs == 1 and facts.compiled_share == 1 and requests <= 1
        return {bucket.index: 0 for bucket in facts.ddp_buckets} if is_one_graph else None
    # A parameter that two pieces use has its gradient only after the earlier one's backward pass.
    first = {
        name: row for row, piece in reversed(list(enumerate(pieces))) for name in piece.parameters
    }
    starts, row = {}, len(pieces) - 1
    for bucket in facts.ddp_buckets:  # DDP starts its all-reduces in the order of its buckets.
        if not first.keys() >= set(bucket.parameters):
            return None
        row = starts[bucket.index] = min([row, *(first[name] for name in bucket.parameters)])
    return starts


def _size(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.{1 if size < 100 * scale else 0}f} {unit}"
    return f"{size} B"


def _cell(title: str, buckets: Sequence[Bucket], order: Mapping[str, int], colour: str) -> _Cell:
    names = [name for bucket in buckets for name in bucket.parameters if name != _UNNAMED]
    layers = [name.rpartition(".")[0] or name for name in sorted(names, key=order.__getitem__)]
    lines = layers[:1] if len(set(layers)) < 2 else [layers[0], f"to {layers[-1]}"]
    return _Cell(f"{title}: {_size(sum(bucket.bytes for bucket in buckets))}", lines, colour)


def _whole(facts: RankFacts, order: Mapping[str, int]) -> _Cell:
    """Return the cell of a model that DDPOptimizer did not cut."""
    if _starts(facts, []) is not None:
        return _cell("One piece", facts.ddp_buckets, order, ACCENT)
    lines = [
        f"{count(facts.graphs, 'graph')} ran, with",
        f"{percent(facts.compiled_share)} of the weights",
    ]
    return _Cell("Not cut", lines, ACCENT if facts.compiled_share == 1 else GREY)


def _fewer(cells: list[_Cell], pieces: list[Bucket], order: Mapping[str, int]) -> list[_Cell]:
    """Replace the pieces in the middle with one cell, if there are too many to draw."""
    if len(cells) <= _MOST_ROWS:
        return cells
    kept = _MOST_ROWS // 2
    middle = pieces[kept:-kept]
    return [*cells[:kept], _cell(f"{len(middle)} pieces", middle, order, ACCENT), *cells[-kept:]]


def _bucket_cells(buckets: list[Bucket], order: Mapping[str, int], most: int) -> list[_Cell]:
    groups = [[bucket] for bucket in buckets]
    if len(groups) > most:
        groups = [buckets[: 1 - most], *groups[1 - most :]]
    return [
        _cell(
            f"{len(group)} buckets" if group[1:] else f"Bucket {group[0].index}", group, order, BLUE
        )
        for group in groups
    ]


def _draw_cell(cell: _Cell, left: float, top: float, height: float) -> list[str]:
    start, room = left + 6, _WIDTH - 10
    parts = [
        rectangle(left, top, _WIDTH, height, tinted(cell.colour, 0.2)),
        text(start, top + 17, shorten(cell.title, room, NORMAL)),
    ]
    for number, line in enumerate(cell.lines, start=1):
        parts.append(small(start, top + 17 + LINE * number, cut_off(line, room, SMALL)))
    return parts


def _draw_rows(
    rows: list[tuple[list[_Cell], list[_Cell]]], *, with_arrows: bool
) -> tuple[list[str], float]:
    """Draw each row's pieces on the left and its buckets on the right, and return the height."""
    column, pitch, top = RIGHT - _WIDTH, _HEIGHT + _GAP, _TOP
    parts = [
        text(LEFT, 13, "Compiled pieces"),
        small(LEFT, 29, "forward ↓, backward ↑"),
        text(column, 13, "DDP's buckets"),
        small(column, 29, "one all-reduce each"),
    ]
    for pieces, buckets in rows:
        height = pitch * max(len(pieces), len(buckets))
        each = height / len(pieces)
        for number, cell in enumerate(pieces):
            parts += _draw_cell(cell, LEFT, top + each * number, each - _GAP)
        for number, cell in enumerate(buckets):
            parts += _draw_cell(cell, column, top + pitch * number, _HEIGHT)
            if with_arrows:
                tip = top + pitch * number + 8
                line = f"M{LEFT + _WIDTH} {top + 8}h8V{tip}H{column - 6}"
                parts.append(f'<path d="{line}" fill="none" stroke="currentColor"/>')
                parts.append(f'<path d="M{column - 1} {tip}l-7-4v8z"/>')
        top += height
    return parts, top - _GAP
