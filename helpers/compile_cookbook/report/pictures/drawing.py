"""The shapes, text and measures that the pictures share."""

import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from ...core.system.text import printable
from .. import plot

ACCENT = "#e8590c"  # This colour always means compiled code.
BLUE, GREEN, PURPLE, GREY = "#2f81f7", "#2da44e", "#a371f7", "#888888"
LEFT, RIGHT = 1, plot.WIDTH - 1  # The margin leaves room for an outline.
NORMAL, SMALL, LINE = 12.5, 11.0, 15


@dataclass(frozen=True)
class Drawing:
    """One result's picture, and the sentences that go under it. Either may be missing."""

    svg: str = ""
    description: str = ""
    notes: list[str] = field(default_factory=list)


def drawing(parts: list[str], height: float, description: str, notes: list[str]) -> Drawing:
    svg = plot.svg(parts, round(height) + 2, escape(printable(description)))
    return Drawing(svg, description, notes)


def _letter_width(letter: str) -> float:
    if unicodedata.east_asian_width(letter) in "WF" or letter in "mwMW%…@":
        return 1.0
    return 0.38 if letter in " .,:;'()[]ijlftrI" else 0.74 if letter.isupper() else 0.63


def width_of(words: str, size: float = NORMAL) -> float:
    """Estimate a text's width in a wide font, since the page chooses the font."""
    return size * sum(map(_letter_width, printable(words)))


def shorten(words: str, room: float, size: float = NORMAL) -> str:
    """Cut out the middle of a text that is wider than `room`."""
    if width_of(words, size) <= room:
        return words
    kept = range(min(len(words) // 2, plot.WIDTH), 0, -1)
    shorter = (f"{words[:each]}…{words[-each:]}" for each in kept)
    return next((one for one in shorter if width_of(one, size) <= room), "…")


def cut_off(words: str, room: float, size: float = NORMAL) -> str:
    """Cut the end off a text that is wider than `room`."""
    if width_of(words, size) <= room:
        return words
    shorter = (f"{words[:kept].rstrip('.')}…" for kept in range(min(len(words), plot.WIDTH), 0, -1))
    return next((one for one in shorter if width_of(one, size) <= room), "…")


def wrap(words: str, room: float, size: float = NORMAL) -> list[str]:
    lines: list[str] = []
    for word in words.split():
        if lines and width_of(f"{lines[-1]} {word}", size) <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(shorten(word, room, size))
    return lines


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    # An element around each dollar sign keeps Jupyter from typesetting maths between two of them.
    return plot.label(x, y, escape(printable(words)).replace("$", "<tspan>$</tspan>"), anchor)


def small(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<g font-size="{SMALL:g}" opacity=".8">{text(x, y, words, anchor)}</g>'


def rectangle(x: float, y: float, width: float, height: float, style: str, radius: int = 5) -> str:
    place = f'x="{x:.4g}" y="{y:.5g}" width="{width:.4g}" height="{height:.5g}"'
    return f'<rect {place} rx="{radius}" {style}/>'


def tinted(colour: str, opacity: float = 0.16) -> str:
    return f'fill="{colour}" fill-opacity="{opacity:g}" stroke="{colour}"'


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Name some numbered things, as in `rank 0`, `stages 0 and 2` or `ranks 0 to 3`."""
    if len(numbers) == 1:
        return f"{noun} {numbers[0]}"
    if len(numbers) > 2 and all(b - a == 1 for a, b in itertools.pairwise(numbers)):
        return f"{noun}s {numbers[0]} to {numbers[-1]}"
    if len(numbers) > 4:
        return f"{noun}s {numbers[0]}, {numbers[1]} and {len(numbers) - 2} more"
    return f"{noun}s {', '.join(map(str, numbers[:-1]))} and {numbers[-1]}"


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"
