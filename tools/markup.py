"""The Markdown that generated tables share."""

import re
from collections.abc import Iterable
from typing import Any

from compile_cookbook.commands import recipes
from compile_cookbook.core.formats.results import Note
from compile_cookbook.report import standing


def text(value: object) -> str:
    """An error message is text, whatever Markdown or HTML it holds."""
    return re.sub(r"[&<>|`*_\[\]\\{}$]", lambda m: f"&#{ord(m[0])};", " ".join(str(value).split()))


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def badge(kind: str, words: str) -> str:
    return f'<span class="badge {kind}">{text(words)}</span>'


def badge_of(result: dict[str, Any] | None, before: str = "") -> str:
    """Return the badge that the result's own card has."""
    if result is None:
        return badge("unknown", "not run")
    found = standing.badge(
        result["verdict"],
        len(result["warnings"]),
        recommended=result["recommended"],
        emulated=Note.CUDA_EMULATED in result["note_kinds"],
    )
    return badge(found.kind, before + found.words)


def link(title: str, recipe: str, anchor: str = "") -> str:
    path = recipes.find(recipe).path
    return f"[{title}](notebooks/{path.parent.name}/{path.name}{'#' if anchor else ''}{anchor})"
