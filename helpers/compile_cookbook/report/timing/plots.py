"""Box plots of speed and timelines of a step, as inline SVG."""

import math
from collections.abc import Callable
from html import escape

from ...core.formats.timings import TimingData, quartiles
from ..plot import WIDTH, label, svg

_COLOURS = {
    "forward": "#8c959f",
    "backward": "#2f81f7",
    "optimizer": "#a371f7",
    "collective": "#e36209",
}
_LEFT, _RIGHT = 12, WIDTH - 14
_ROW, _NAME = 40, 15  # A row has its name on top, so that the bars get the whole width.


def _box(left: float, right: float, top: float, height: float, paint: str) -> str:
    width = max(0.7, right - left)
    return f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{height}" {paint}/>'


def _frame(
    timing: TimingData, least: float, most: float, caption: str
) -> tuple[Callable[[float], float], list[str]]:
    """Return a function from a value to its x position, and the SVG for the axes and labels."""
    rough = (most - least) / 6
    unit = 10 ** math.floor(math.log10(rough))
    tick = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
    bottom = _ROW * len(timing.variants)

    def x(value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (value - least) / (most - least)

    parts = [label((_LEFT + _RIGHT) / 2, bottom + 30, escape(caption))]
    for number in range(math.ceil(least / tick), math.floor(most / tick) + 1):
        parts.append(f'<path d="M{x(number * tick):.1f} 0V{bottom}" stroke="#8884"/>')
        parts.append(label(x(number * tick), bottom + 14, f"{number * tick:g}"))
    for row, variant in enumerate(timing.variants):
        parts.append(label(_LEFT, _ROW * row + _NAME - 2, escape(variant.name), "start"))
    return x, parts


def boxes(timing: TimingData, link: str) -> str:
    """Draw a box plot of each variant's speed, relative to the first variant."""
    speeds = [timing.speed(variant.name, link) for variant in timing.variants]
    caption = f"speed over {timing.variants[0].name}: median, quartiles and range"
    x, parts = _frame(timing, min(map(min, speeds)) - 0.03, max(map(max, speeds)) + 0.03, caption)
    for row, values in enumerate(speeds):
        low, median, high = map(x, quartiles(values))
        top = _ROW * row + _NAME + 4
        parts.append(_box(x(min(values)), x(max(values)), top + 6.5, 1, 'opacity=".6"'))
        parts.append(_box(low, high, top, 14, f'fill="{_COLOURS["backward"]}"'))
        parts.append(_box(median - 1, median + 1, top - 1, 16, ""))
    return svg(parts, _ROW * len(speeds) + 36, "Box plots of speed")


def timeline(timing: TimingData, link: str) -> str:
    """Draw when each variant computes and communicates during one profiled step."""
    traces = [variant.on(link).trace for variant in timing.variants]
    if not (end := max((span.end for trace in traces for span in trace), default=0)):
        return ""
    x, parts = _frame(timing, 0, end, "milliseconds into one profiled step on rank 0")
    for row, trace in enumerate(traces):
        for span in trace:
            top = _ROW * row + _NAME + (13 if span.lane == "collective" else 3)
            parts.append(_box(x(span.start), x(span.end), top, 9, f'fill="{_COLOURS[span.lane]}"'))
    legend = _ROW * len(traces) + 40
    for position, (lane, colour) in enumerate(_COLOURS.items()):
        left = _LEFT + 80 * position
        parts.append(_box(left, left + 9, legend, 9, f'fill="{colour}"'))
        parts.append(label(left + 13, legend + 9, lane, "start"))
    return svg(parts, legend + 14, "Compute and collectives over one step")
