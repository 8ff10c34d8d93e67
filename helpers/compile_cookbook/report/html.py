"""A result as HTML that needs no style sheet and suits a light or a dark page.

Text takes the page's colour, and lines and backgrounds are translucent grey.
"""

from collections.abc import Iterable
from html import escape

from ..result import Result
from . import facts, plot

_BADGE = {"pass": "#1a7f37", "not_compiled": "#9a6700", "inconclusive": "#6e7781"}
_BADGE["unsupported"] = _BADGE["inconclusive"]
_FAILED = "#cf222e"
_STORY_LIMIT = 6000


def text(value: object) -> str:
    """`value` as inert text. Jupyter would typeset what stands between two dollar signs."""
    return escape(str(value)).replace("$", "<span>$</span>")


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Cells are HTML already. The table scrolls sideways rather than squeezing its columns."""
    style = "text-align:left;vertical-align:top;padding:.2em .8em .2em 0"

    def line(tag: str, cells: Iterable[str]) -> str:
        inner = "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell in cells)
        return f'<tr style="background:none;border-bottom:1px solid #8884">{inner}</tr>'

    return (
        '<div style="overflow-x:auto"><table class="cookbook-table" style="border-collapse:'
        'collapse;table-layout:auto;margin:.3em 0;color:inherit;overflow-wrap:normal">'
        f"{line('th', header)}{''.join(line('td', row) for row in rows)}</table></div>"
    )


def details(title: str, body: str, *, is_open: bool = False) -> str:
    return (
        f'<details class="cookbook-details"{" open" * is_open}>'
        f'<summary style="cursor:pointer">{text(title)}</summary>{body}</details>'
    )


def _stories(result: Result) -> str:
    parts = []
    for failure in result.failures:
        story = failure.story or failure.summary
        if len(story) > _STORY_LIMIT:
            story = f"{story[: _STORY_LIMIT // 3]}\n[...]\n{story[-2 * _STORY_LIMIT // 3 :]}"
        style = "max-height:24em;overflow:auto;white-space:pre;font-size:.85em;color:inherit"
        what = "stack" if result.verdict == "timeout" else "full error"
        title = f"{failure.who.capitalize()}: {what}"
        parts.append(details(title, f'<pre style="{style}">{text(story)}</pre>'))
    return "".join(parts)


def _errors(result: Result) -> str:
    if not result.worst:
        return ""
    rows = [
        (
            row.kind,
            text(row.problem or f"{row.error:.1e}"),
            f"{row.allowance:.1e}",
            text(
                f"{'' if row.kind == 'loss' else row.name + ', '}step {row.step}, rank {row.rank}"
            ),
        )
        for row in facts.worst_by_kind(result)
    ]
    body = plot.render(result) + table(("Worst", "Error", "Allowed", "Where"), rows)
    title = f"Error against allowance, over {result.compared:,} comparisons"
    return details(title, body, is_open=result.recommended or result.verdict == "mismatch")


def _compiler_events(result: Result) -> str:
    if not (events := facts.compiler_events(result)):
        return ""
    items = "".join(f"<li>{text(event)}</li>" for event in events)
    return details(
        "Graph breaks and recompiles", f"<ul>{items}</ul>", is_open=result.verdict == "not_compiled"
    )


def render(result: Result) -> str:
    colour = _BADGE.get(result.verdict, _FAILED)
    summary = {**facts.summary(result), "Run": facts.setup(result), **facts.advice(result)}
    lines = "".join(
        f'<div style="display:flex;gap:.6em"><span style="flex:0 0 5.6em;opacity:.75">{label}'
        f'</span><span style="min-width:0">{text(value)}</span></div>'
        for label, value in [*summary.items(), *(("Note", note) for note in result.notes)]
    )
    return (
        f'<div class="cookbook-report" style="border-left:4px solid {colour};background:#8881;'
        f'padding:.6em .8em;line-height:1.5;overflow-wrap:anywhere">'
        f'<div><b style="background:{colour};color:#fff;border-radius:4px;padding:.1em .5em">'
        f"{text(result.verdict)}</b> <b>{text(result.name)}</b></div>"
        f'<div style="margin:.4em 0">{text(result.reason)}</div>'
        f"{lines}{_errors(result)}{_compiler_events(result)}{_stories(result)}</div>"
    )
