"""Where the time of a step goes, as one bar for each run."""

from collections.abc import Sequence

from ...core.formats.advice import Breakdown
from ..sentences.advice import PARTS
from . import drawing
from .drawing import LEFT, LINE, RIGHT

_COLOURS = {
    "compiled": drawing.ACCENT,
    "eager": drawing.BLUE,
    "communication": drawing.PURPLE,
    "optimizer": drawing.GREEN,
    "data": "#d4a72c",
    "loop": drawing.GREY,
}
_BAR = 22


def draw(runs: Sequence[tuple[str, Breakdown]]) -> str:
    """Return the picture as SVG. All bars have the same scale."""
    shapes, y = list[str](), 0.0
    scale = (RIGHT - LEFT) / max(parts.total for _, parts in runs)
    for name, parts in runs:
        shapes.append(drawing.text(LEFT, y + LINE - 3, f"{name}: {1e3 * parts.total:,.1f} ms"))
        x, y = float(LEFT), y + LINE + 2
        for part, colour in _COLOURS.items():
            if width := scale * getattr(parts, part):
                shapes.append(drawing.rectangle(x, y, width, _BAR, f'fill="{colour}"', radius=0))
                x += width
        y += _BAR + 10
    for part, colour in _COLOURS.items():
        shapes.append(drawing.rectangle(LEFT, y + 2, 11, 11, f'fill="{colour}"', radius=2))
        shapes.append(drawing.text(LEFT + 17, y + LINE - 3, PARTS[part]))
        y += LINE + 2
    description = "A bar for each run shows how its step divides into the parts of the table."
    return drawing.drawing(shapes, y, description, []).svg
