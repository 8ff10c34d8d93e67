"""The order to use for each stack: in full on the front page, and in brief in the README."""

import re
from pathlib import Path

import nbformat

import notebook_page
from compile_cookbook.commands import cells, recipes
from compile_cookbook.core.stacks import GROUPS, Page
from labels import label
from markup import badge, badge_of, link, table, text
from provenance import gpu_statement, on_several_gpus, ran_on
from published import Sweep, load, on_gpus, releases
from snippets import example, snippet


def _broken_on(stack: Page, directory: Path) -> list[str]:
    found = {
        release: sweep.find(recipe=stack.recipe, name=stack.check)
        for release, sweep in releases(directory).items()
    }
    return [release for release, one in found.items() if one and one["verdict"] != "pass"]


def _order(stack: Page) -> str:
    return stack.order or recipes.find(stack.recipe).title.partition(": ")[2]


def code(stack: Page) -> str:
    """Return the code to copy. A stack that has only a section of a page has its code there."""
    if not stack.section:
        return snippet(stack.recipe)
    prose = "\n".join(map(cells.source, cells.read(recipes.find(stack.recipe).path)))
    section = prose.partition(f"## {stack.section}\n")[2]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0]


def _badges(stack: Page, name: str, cpu: Sweep, gpu: Sweep) -> str:
    on_cpu, on_gpu = (sweep.find(recipe=stack.recipe, name=name) for sweep in (cpu, gpu))
    shown = [badge_of(on_cpu)]
    if on_gpu:
        shown.append(badge_of(on_gpu, "GPUs: " if on_several_gpus(on_gpu) else "1 GPU: "))
    return " ".join(shown)


def _link(title: str, stack: Page) -> str:
    return link(title, stack.recipe, stack.section.lower())


def _row(stack: Page, cpu: Sweep, gpu: Sweep, directory: Path) -> str:
    badges = [_badges(stack, stack.check, cpu, gpu)]
    badges += [badge("fails", f"fails on torch {one}") for one in _broken_on(stack, directory)]
    others = [
        [label(stack.recipe, name), _badges(stack, name, cpu, gpu), text(found["cost"])]
        for name in stack.others
        if (found := cpu.find(recipe=stack.recipe, name=name))
    ]
    script = example(stack.recipe).name
    download = "" if stack.section else f", or download [`{script}`](examples/{script})"
    parts = [
        f'<details class="stack" id="row-{stack.section.lower() or stack.recipe}" markdown="1">',
        f'<summary markdown="span">**{stack.title}** <span class="order">{_order(stack)}</span> '
        f'<span class="badges">{" ".join(badges)}</span></summary>',
        f"```python\n{code(stack)}```",
        f"{_link('Read why, and what the traps are', stack)}{download}.",
        table(["Other order", "Result", "What the run showed"], others) if others else "",
        "</details>",
    ]
    return "\n\n".join(parts)


def sources(directory: Path) -> str:
    return (
        f"The CPU verdicts come from {ran_on(load('recipes', directory=directory))}, except that "
        f"XLA's come from an older torch.\n{gpu_statement(on_gpus(directory))}"
    )


def picker(directory: Path) -> str:
    """A link to each stack's page."""
    lines = (
        f"- **{title}** {' '.join(_link(stack.title, stack) for stack in stacks)}"
        for title, stacks in GROUPS.items()
    )
    return '<div class="picker" markdown="1">\n\n' + "\n".join(lines) + "\n\n</div>"


def picture(recipe: str) -> str:
    """The picture that a page leads with, as that page's last run drew it."""
    cell = notebook_page.first_picture(nbformat.read(recipes.find(recipe).path, as_version=4).cells)
    assert cell is not None
    return notebook_page.outputs(cell).replace("\n", " ")


def orders(directory: Path) -> str:
    cpu, gpu, parts = load("recipes", "xla", directory=directory), on_gpus(directory), []
    for title, stacks in GROUPS.items():
        parts += [f"### {title}", *(_row(stack, cpu, gpu, directory) for stack in stacks)]
    return "\n\n".join([*parts, sources(directory)])


def in_brief(directory: Path) -> str:
    cpu, rows = load("recipes", "xla", directory=directory), []
    for title, stacks in GROUPS.items():
        rows.append([f"**{title}**", "", "", ""])
        for stack in stacks:
            verdict = [re.sub("<.*?>", "", _badges(stack, stack.check, cpu, Sweep([], {})))]
            verdict += [f"**fails on torch {one}**" for one in _broken_on(stack, directory)]
            name = example(stack.recipe).name
            script = "" if stack.section else f"[`{name}`](examples/{name})"
            rows.append([_link(stack.title, stack), _order(stack), script, "; ".join(verdict)])
    header = ("Stack, and its proof", "The order to use", "Whole script", "Verdict")
    return f"{table(header, rows)}\n\n{sources(directory)}"
