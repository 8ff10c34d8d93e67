"""The words for a page and for each of its checks, as the page's own notebook gives them."""

import ast
from functools import cache

from compile_cookbook.commands import cells, recipes
from compile_cookbook.core.stacks import STACKS


@cache
def labels(recipe: str) -> dict[str, str]:
    """Return each check's label by its name, in the page's order."""
    return {
        str(name): ast.literal_eval(keyword.value)
        for name, call in cells.checks(cells.read(recipes.find(recipe).path))
        for keyword in call.keywords
        if keyword.arg == "label"
    }


def label(recipe: str, check: str) -> str:
    """A published sweep may have a check that the page has renamed since."""
    return labels(recipe).get(check) or check.replace("_", " ").capitalize()


def title(recipe: str) -> str:
    """The page's name: its row's on the front page, or how its heading starts."""
    rows = (stack.title for stack in STACKS if stack.recipe == recipe)
    return next(rows, None) or recipes.find(recipe).title.partition(":")[0]
