"""The bar chart of the speed page, as inline SVG."""

from dataclasses import dataclass
from html import escape

from compile_cookbook.report.plot import WIDTH, label, svg
from compile_cookbook.report.timing.plots import box

_LEFT, _RIGHT, _ROW, _HEADING = 172, WIDTH - 6, 18, 26


@dataclass(frozen=True)
class Bar:
    title: str
    speed: float
    paint: str


def chart(groups: dict[str, list[Bar]], baseline: str) -> str:
    """Draw each group's bars under its name, with a line at the speed of the baseline."""
    most = 1.02 * max(bar.speed for bars in groups.values() for bar in bars)

    def x(speed: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * speed / most

    parts, y = [], 0
    for name, bars in groups.items():
        y += _HEADING
        parts.append(f'<g font-weight="bold">{label(2, y - 6, escape(name), "start")}</g>')
        for bar in bars:
            parts.append(label(2, y + 12, escape(bar.title), "start"))
            parts.append(box(x(0), x(bar.speed), y + 2, _ROW - 5, bar.paint))
            y += _ROW
    for quarter in range(int(4 * most) + 1):
        stroke = "currentColor" if quarter == 4 else "#8884"
        parts.append(f'<path d="M{x(quarter / 4):.1f} {_HEADING - 4}V{y + 2}" stroke="{stroke}"/>')
        if quarter % 2 == 0:
            parts.append(label(x(quarter / 4), y + 16, f"{quarter / 4:g}"))
    caption = f"speed over {baseline}"
    parts.append(label(WIDTH / 2, y + 34, caption))
    return f"<div>{svg(parts, y + 40, f'Bar chart of {caption}')}</div>"
