"""What wraps what, as nested boxes, with compiled code shaded and graph breaks marked."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...core.formats.outline import Box
from ...core.formats.results import RankFacts, ResultData
from ..sentences.verdict import count
from .drawing import (
    ACCENT,
    GREY,
    LEFT,
    LINE,
    RIGHT,
    SMALL,
    Drawing,
    drawing,
    numbered,
    percent,
    rectangle,
    small,
    text,
    width_of,
    wrap,
)

_PADDING, _GAP, _MOST_MODELS, _NARROWEST = 8, 5, 8, 150
_BREAK_COLOUR = "#8250df"


def walk(boxes: Sequence[Box]) -> Iterator[Box]:
    for box in boxes:
        yield box
        yield from walk(box.children)


def legend(results: Sequence[ResultData]) -> str:
    boxes = [box for result in results for facts in result.ranks for box in walk(facts.outline)]
    words = "Each box is a wrapper or a module, and the orange ones ran as compiled code."
    if any(box.breaks for box in boxes):
        words += " A purple mark counts the graph breaks in the code of that box's class."
    return words


def draw(result: ResultData) -> Drawing:
    groups: dict[str, list[int]] = {}
    for rank, facts in enumerate(result.ranks):
        if facts.outline:
            key = repr(([_without_shares(box) for box in facts.outline], len(facts.breaks)))
            groups.setdefault(key, []).append(rank)
    if not groups:
        return Drawing(notes=["This run recorded no model to draw."])
    # Each model comes with its ranks, and with the box that each of those ranks recorded for it.
    models = [
        (ranks, boxes)
        for ranks in groups.values()
        for boxes in zip(*(result.ranks[rank].outline for rank in ranks), strict=True)
    ]
    models.sort(key=lambda model: model[1][0].stage or 0)
    parts, described, y = [], [], 1.0
    for ranks, boxes in models[:_MOST_MODELS]:
        heading = f"On {numbered('rank', ranks)}" if len(groups) > 1 else ""
        if boxes[0].stage is not None:
            heading = f"Stage {boxes[0].stage}, on {numbered('rank', ranks)}"
        if heading:
            parts.append(small(LEFT, y + 11, heading))
            y += LINE + 2
        y = _draw_box(parts, boxes, LEFT, RIGHT, y) + _PADDING
        described.append(f"{heading}{': ' if heading else ''}{_describe(boxes)}.")
    notes = []
    if len(models) > _MOST_MODELS:
        notes.append(f"Only the first {_MOST_MODELS} of {len(models)} stages or models are drawn.")
    on_ranks = [(ranks, _notes(result.ranks[ranks[0]])) for ranks in groups.values()]
    if all(found == on_ranks[0][1] for _, found in on_ranks) and not any(
        result.ranks[ranks[0]].breaks for ranks, _ in on_ranks[1:]
    ):
        notes += on_ranks[0][1]
    else:
        notes += [
            f"On {numbered('rank', ranks)}: {' '.join(found)}" for ranks, found in on_ranks if found
        ]
    return drawing(parts, y - _PADDING, " ".join(described), notes)


def _without_shares(box: Box) -> Box:
    return replace(box, held_share=None, children=[_without_shares(one) for one in box.children])


def _notes(facts: RankFacts) -> list[str]:
    boxes, notes = list(walk(facts.outline)), []
    if not facts.compiled_share and not any(box.compile_requested for box in boxes):
        notes.append("No part of the model ran compiled.")
    if facts.compiled_share and facts.gave_up:
        notes.append(f"From step {facts.gave_up.step} on, compiled code fell back to eager.")
    marked = sum(box.breaks for box in boxes)
    if rest := len(facts.breaks) - marked:
        breaks = count(rest, "more graph break" if marked else "graph break")
        notes.append(f"The run had {breaks} in other code, such as a hook.")
    return notes


def _title(box: Box) -> str:
    return box.title if box.count == 1 else f"{box.count} × {box.title}"


def _never_ran(box: Box) -> bool:
    return box.compile_requested and box.compiled == "none"


def _details(boxes: Sequence[Box]) -> list[str]:
    """Return the remarks on a box, given the same box as each rank recorded it."""
    box = boxes[0]
    details = ["fully_shard"] if box.fully_shard else []
    shares = [one.held_share for one in boxes if one.held_share is not None]
    if shares and min(shares) < 1:
        extremes = dict.fromkeys([percent(min(shares)), percent(max(shares))])
        details.append(f"each rank holds {' to '.join(extremes)}")
    if _never_ran(box):
        details.append("compile was asked for, but nothing ran compiled")
    elif box.compiled == "part" and (box.compile_requested or not box.children):
        details.append("only partly compiled")
    return details


def _children(boxes: Sequence[Box]) -> Iterator[tuple[Box, ...]]:
    return zip(*(box.children for box in boxes), strict=True)


def _describe(boxes: Sequence[Box]) -> str:
    box, remarks = boxes[0], _details(boxes)
    if box.compiled == "all":
        remarks.insert(0, "compiled")
    if box.breaks:
        remarks.append(count(box.breaks, "graph break"))
    words = _title(box) + (f" ({', '.join(remarks)})" if remarks else "")
    inside = "; ".join(map(_describe, _children(boxes)))
    return f"{words} contains [{inside}]" if inside else words


def _style(box: Box, *, on_shade: bool) -> str:
    """A shaded box has only shaded boxes in it, so the outermost one shades them all."""
    if box.compiled == "all":
        return f'fill="{ACCENT}" fill-opacity="{0.05 if on_shade else 0.2}" stroke="{ACCENT}"'
    if _never_ran(box):
        return f'fill="none" stroke="{ACCENT}" stroke-width="1.5" stroke-dasharray="5 4"'
    if box.compiled == "part" and (box.compile_requested or not box.children):
        return f'fill="none" stroke="{ACCENT}" stroke-width="1.5"'
    return f'fill="{GREY}" fill-opacity=".06" stroke="{GREY}"'


def _break_mark(right: float, top: float, breaks: int) -> tuple[str, float]:
    """Return a badge with a lightning bolt and the number of breaks, and the badge's width."""
    words = count(breaks, "break")
    width = width_of(words, SMALL) + 22
    left = right - width
    bolt = f'<path d="M{left + 11:.0f} {top + 2:.0f}l-6 7h4l-2 6 7-8h-4z"/>'
    badge = rectangle(left, top, width, 17, f'fill="{_BREAK_COLOUR}"', radius=8)
    label = text(left + 17, top + 12, words)
    return f'{badge}<g fill="#fff" font-size="{SMALL:g}">{bolt}{label}</g>', width + 4


def _draw_box(
    parts: list[str],
    boxes: Sequence[Box],
    left: float,
    right: float,
    top: float,
    *,
    on_shade: bool = False,
) -> float:
    """Add a box and all that is in it to `parts`, and return where it ends."""
    box, inside = boxes[0], list[str]()
    start, end = left + _PADDING, right - _PADDING
    mark, taken = _break_mark(right - 4, top + 4, box.breaks) if box.breaks else ("", 0)
    title, details, y = _title(box), ", ".join(_details(boxes)), top + 2
    for line in wrap(title, end - start - taken):
        y += LINE
        inside.append(text(start, y, line))
    if details and width_of(title) + width_of(details, SMALL) + 10 <= end - start - taken:
        inside.append(small(end - taken, y, details, "end"))
    else:
        for line in wrap(details, end - start, SMALL):
            y += LINE
            inside.append(small(start, y, line))
    y += _PADDING
    # Boxes that are nested very deeply stop getting narrower, so that their text keeps some room.
    inset = _PADDING if right - left > _NARROWEST else 0
    shaded = on_shade or box.compiled == "all"
    for child in _children(boxes):
        y = _draw_box(inside, child, left + inset, right - inset, y, on_shade=shaded) + _GAP
    bottom = y + (_PADDING - _GAP if box.children else 0)
    frame = rectangle(left, top, right - left, bottom - top, _style(box, on_shade=on_shade))
    parts += [frame, *inside, mark]
    return bottom
