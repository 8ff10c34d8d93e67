"""A timing as text and as HTML."""

import statistics
import textwrap

from ..timing.result import UNSHAPED, Timing, Variant, spread
from . import timing_plots
from .html import details, table, text


def link_title(timing: Timing, link: str) -> str:
    if link != UNSHAPED:
        return f"An emulated {link} link, on CPUs"
    return "Unshaped loopback, on CPUs" if timing.device == "cpu" else "The GPUs' own link"


def setup(timing: Timing) -> str:
    return (
        f"{timing.model}, batch {timing.batch_size}, {timing.precision}, {timing.backend}; "
        f"{timing.world_size} × {timing.device} over {timing.dist_backend}; {timing.hardware}; "
        f"torch {timing.versions['torch']}; {len(timing.variants[0].links[0].seconds)} rounds"
    )


def communication(timing: Timing, link: str) -> str:
    if (share := timing.communication(link)) is None:
        return ""
    return f"The all-reduce alone takes {share:.2f} of a step with no communication."


def speeds(timing: Timing, link: str) -> list[list[str]]:
    """A table, its header first."""
    rows = [["Variant", f"Speed over {timing.variants[0].name}", "Step", "Overlapped"]]
    for variant in timing.variants:
        on_link = variant.on(link)
        step, hidden = statistics.median(on_link.seconds), on_link.hidden_share
        speed = spread(timing.speed(variant.name, link))
        overlapped = "" if hidden is None else f"{hidden:.0%}"
        rows.append([variant.name, speed, f"{step * 1e3:.0f} ms", overlapped])
    return rows


def costs(timing: Timing) -> list[list[str]]:
    def row(variant: Variant) -> list[str]:
        cold = "" if variant.cold_seconds is None else f"{variant.cold_seconds:.1f} s"
        warm, peak = f"{variant.warm_seconds:.1f} s", f"{variant.peak_bytes / 2**20:,.0f} MiB"
        return [variant.name, str(variant.graphs), cold, warm, peak]

    memory = "Peak resident" if timing.device == "cpu" else "Peak allocated"
    header = ["Variant", "Graphs", "First step, cold", "First step, warm", memory]
    return [header, *map(row, timing.variants)]


def _remarks(timing: Timing) -> list[str]:
    return [f"{name} is not timed: {why}" for name, why in timing.left_out.items()] + timing.notes


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_text(timing: Timing) -> str:
    lines = [setup(timing)]
    for link in timing.links:
        lines.append(f"{link_title(timing, link)}. {communication(timing, link)}".strip())
        lines += _aligned(speeds(timing, link))
    lines += ["Compile time and memory.", *_aligned(costs(timing)), *_remarks(timing)]
    return f"{timing.name}: timed\n" + textwrap.indent("\n".join(lines), "  ")


def _table(rows: list[list[str]]) -> str:
    return table(map(text, rows[0]), (map(text, row) for row in rows[1:]))


def as_html(timing: Timing) -> str:
    parts = [f"<div><b>{text(timing.name)}</b>: {text(setup(timing))}</div>"]
    parts += [f"<div>{text(remark)}</div>" for remark in _remarks(timing)]
    for link in timing.links:
        body = (
            f"<div>{communication(timing, link)}</div>{timing_plots.boxes(timing, link)}"
            f"{_table(speeds(timing, link))}{timing_plots.timeline(timing, link)}"
        )
        parts.append(details(link_title(timing, link), body, is_open=link == timing.links[0]))
    parts.append(details("Compile time and memory", _table(costs(timing)), is_open=True))
    return (
        '<div class="cookbook-report" style="border-left:4px solid #2f81f7;background:#8881;'
        f'padding:.6em .8em;line-height:1.5">{"".join(parts)}</div>'
    )
