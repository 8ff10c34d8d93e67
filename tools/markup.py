"""The Markdown that generated tables share."""

import re
from collections.abc import Iterable

from compile_cookbook.commands import recipes


def text(value: object) -> str:
    """An error message is text, whatever Markdown or HTML it holds."""
    return re.sub(r"[&<>|`*_\[\]\\{}$]", lambda m: f"&#{ord(m[0])};", " ".join(str(value).split()))


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def badge(verdict: str, before: str = "", after: str = "") -> str:
    """In the colour that a report gives that verdict."""
    words = text(before + verdict.replace("_", " ") + after)
    return f'<span class="badge {verdict.replace(" ", "_")}">{words}</span>'


def link(title: str, recipe: str) -> str:
    path = recipes.find(recipe).path
    return f"[{title}](notebooks/{path.parent.name}/{path.name})"
