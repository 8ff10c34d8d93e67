"""Box plots of speed and timelines of a step, as inline SVG."""

import math
import textwrap
from dataclasses import dataclass
from html import escape

from ...core.formats.timings import TimingData, Variant, quartiles
from ..plot import WIDTH, label, svg
from .tables import row_title

_LANES = {
    "forward": "#8c959f",
    "backward": "#2f81f7",
    "optimizer": "#a371f7",
    "collective": "#e36209",
}
# The paint of a box. The run with no communication is only an outline, because it is not an order.
RECOMMENDED = 'fill="#2da44e"'
ORDER = 'fill="#2f81f7"'
LIMIT = 'fill="#8882" stroke="#8c959f" stroke-dasharray="3 2"'

_LEFT, _RIGHT = 12, WIDTH - 14
# A row has its title on top, so that the bars get the whole width.
_LINE, _BARS = 15, 27
_LINE_CHARACTERS = 46


def box(left: float, right: float, top: float, height: float, paint: str) -> str:
    width = max(0.7, right - left)
    return f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{height}" {paint}/>'


def _title_lines(title: str) -> list[str]:
    """Break a title into lines of SVG text, with the code between backticks in monospace."""
    lines, is_code = [], False
    for line in textwrap.wrap(title, _LINE_CHARACTERS, break_on_hyphens=False):
        words = ""
        for number, piece in enumerate(map(escape, line.split("`"))):
            if number:
                is_code = not is_code
            code = f'<tspan font-family="monospace" font-size="11.5">{piece}</tspan>'
            words += code if is_code else piece
        lines.append(words)
    return lines


@dataclass
class _Frame:
    """The axis of a plot, and a titled row for each variant."""

    least: float
    most: float
    parts: list[str]
    tops: list[int]  # Where each row's bars begin.
    height: int = 0

    def x(self, value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (value - self.least) / (self.most - self.least)


def _frame(timing: TimingData, least: float, most: float, caption: str) -> _Frame:
    frame, bottom = _Frame(least, most, parts=[], tops=[]), 0
    for variant in timing.variants:
        texts = ""
        for line in _title_lines(row_title(timing, variant)):
            bottom += _LINE
            texts += label(_LEFT, bottom - 2, line, "start")
        frame.parts.append(
            f'<g opacity=".7">{texts}</g>' if variant.name == timing.bound else texts
        )
        frame.tops.append(bottom)
        bottom += _BARS
    rough = (most - least) / 6
    unit = 10 ** math.floor(math.log10(rough))
    tick = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
    for number in range(math.ceil(least / tick), math.floor(most / tick) + 1):
        x = frame.x(number * tick)
        frame.parts.append(f'<path d="M{x:.1f} 0V{bottom}" stroke="#8883"/>')
        frame.parts.append(label(x, bottom + 14, f"{number * tick:g}"))
    frame.parts.append(label((_LEFT + _RIGHT) / 2, bottom + 30, caption))
    frame.height = bottom + 36
    return frame


def _paint(timing: TimingData, variant: Variant) -> str:
    if variant.name == timing.bound:
        return LIMIT
    return RECOMMENDED if variant.recommended else ORDER


def boxes(timing: TimingData, link: str) -> str:
    """Draw a box plot of each variant's speed, relative to the first variant."""
    speeds = [timing.speed(variant.name, link) for variant in timing.variants]
    least, most = min(map(min, speeds)) - 0.03, max(map(max, speeds)) + 0.03
    frame = _frame(timing, least, most, "speed over the baseline: median, quartiles, range")
    parts, x = frame.parts, frame.x
    for variant, values, top in zip(timing.variants, speeds, frame.tops, strict=True):
        low, median, high = map(x, quartiles(values))
        parts.append(box(x(min(values)), x(max(values)), top + 10.5, 1, 'opacity=".6"'))
        parts.append(box(low, high, top + 4, 14, _paint(timing, variant)))
        muted = 'fill="#8c959f"' if variant.name == timing.bound else ""
        parts.append(box(median - 1, median + 1, top + 3, 16, muted))
    return svg(parts, frame.height, "Box plots of speed")


def timeline(timing: TimingData, link: str) -> str:
    """Draw when each variant computes and communicates during one profiled step."""
    traces = [variant.on(link).trace for variant in timing.variants]
    if not (end := max((span.end for trace in traces for span in trace), default=0)):
        return ""
    frame = _frame(timing, 0, end, "milliseconds into one profiled step on rank 0")
    parts, x = frame.parts, frame.x
    for variant, trace, top in zip(timing.variants, traces, frame.tops, strict=True):
        muted = ' opacity=".45"' if variant.name == timing.bound else ""
        for span in trace:
            lane = top + (13 if span.lane == "collective" else 3)
            paint = f'fill="{_LANES[span.lane]}"{muted}'
            parts.append(box(x(span.start), x(span.end), lane, 9, paint))
    legend = frame.height + 4
    for position, (name, colour) in enumerate(_LANES.items()):
        left = _LEFT + 80 * position
        parts.append(box(left, left + 9, legend, 9, f'fill="{colour}"'))
        parts.append(label(left + 13, legend + 9, name, "start"))
    return svg(parts, legend + 14, "Compute and collectives over one step")
