"""A plot of each step's error divided by its tolerance, as inline SVG.

It is written directly, not by a plotting library, so that its text can take the page's colour and
a page of a dozen reports stays small.
"""

import math

from ..core.formats.results import Comparison, ResultData

_COLOURS = {
    "loss": "#2f81f7",
    "gradient": "#e36209",
    "update": "#a371f7",
    "buffer": "#1b9aaa",
    "replica": "#bf4b8a",
}
# The plot is about as wide as a phone, so that its labels are not scaled down on one.
WIDTH, _HEIGHT = 340, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 334, 10, 128
_LEAST_POWER, _MOST_POWER = -4, 6


def _power(ratio: float) -> float:
    """Return the power of ten at which to draw a ratio.

    Exact agreement is drawn on the lower edge, and a missing or NaN tensor on the upper edge.
    """
    return _LEAST_POWER if ratio <= 0 else min(max(math.log10(ratio), _LEAST_POWER), _MOST_POWER)


def label(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def svg(parts: list[str], height: int, description: str) -> str:
    return (
        f'<svg viewBox="0 0 {WIDTH} {height}" style="display:block;width:100%;max-width:440px;'
        f'margin:.5em 0" role="img" aria-label="{description}" font-size="12.5" '
        f'fill="currentColor">{"".join(parts)}</svg>'
    )


def _line(points: list[tuple[float, float]], colour: str, *, dashed: bool) -> str:
    path = "M" + "L".join(f"{x:.0f} {y:.1f}" for x, y in points)
    if dashed:
        return f'<path d="{path}" fill="none" stroke="{colour}" stroke-dasharray="2 3"/>'
    dots = "".join(f"M{x:.0f} {y:.1f}h0" for x, y in points)
    return (
        f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        f'<path d="{dots}" stroke="{colour}" stroke-width="5" stroke-linecap="round"/>'
    )


def render(result: ResultData) -> str:
    rows = result.worst + result.control_worst
    last_step = max(row.step for row in rows)
    top = max(2, 2 * math.ceil(max(_power(row.ratio) for row in rows) / 2))

    def x(step: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (step - 0.5) / last_step

    def y(power: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (power - _LEAST_POWER) / (top - _LEAST_POWER)

    def series(source: list[Comparison], kind: str) -> list[tuple[float, float]]:
        return [(x(row.step), y(_power(row.ratio))) for row in source if row.kind == kind]

    parts = [
        f'<path d="M{_LEFT} {_TOP}H{_RIGHT}V{y(0):.1f}H{_LEFT}z" fill="#cf222e" opacity=".12"/>',
        label(_RIGHT - 4, y(0) - 4, "over the tolerance", "end"),
        f'<g transform="rotate(-90)">{label(-(_TOP + _BOTTOM) / 2, 10, "error / tolerance")}</g>',
    ]
    for power in range(_LEAST_POWER, top + 1, 2):
        edge = {_LEAST_POWER: "≤", _MOST_POWER: "≥"}.get(power, "")
        stroke = "#cf222e" if power == 0 else "#8884"
        parts.append(f'<path d="M{_LEFT} {y(power):.1f}H{_RIGHT}" stroke="{stroke}"/>')
        parts.append(label(_LEFT - 4, y(power) + 3, f"{edge}1e{power}" if power else "1", "end"))
    for step in range(1, last_step + 1, math.ceil(last_step / 5)):
        parts.append(label(x(step), _BOTTOM + 15, f"step {step}"))
    kinds = [kind for kind in _COLOURS if any(row.kind == kind for row in result.worst)]
    for position, kind in enumerate(kinds):
        if eager_run := series(result.control_worst, kind):
            parts.append(_line(eager_run, _COLOURS[kind], dashed=True))
        parts.append(_line(series(result.worst, kind), _COLOURS[kind], dashed=False))
        left = 12 + 68 * position
        parts.append(_line([(left, 161)], _COLOURS[kind], dashed=False))
        parts.append(label(left + 6, 165, kind, "start"))
    dotted = " Dotted: without compile." if result.control_worst else ""
    parts.append(label(9, 184, f"Each step's worst tensor.{dotted}", "start"))
    return svg(parts, _HEIGHT, "Error divided by tolerance at each step")
