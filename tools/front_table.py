"""The order to use for each stack: in full on the front page, and in brief in the README."""

from pathlib import Path
from typing import Any

from compile_cookbook.commands import recipes
from compile_cookbook.core.stacks import GROUPS, Page
from labels import label
from markup import badge, link, table
from provenance import gpu_statement, on_several_gpus, ran_on
from published import Sweep, load, on_gpus, releases
from snippets import snippet

Digest = dict[str, Any]
_FAILURES = {
    "error": "Raises an error.",
    "timeout": "Hangs.",
    "mismatch": "Trains with wrong numbers, and raises nothing.",
    "not_compiled": "Trains correctly, but nothing is compiled and nothing says so.",
}


def cost(other: Digest, recipe: Digest) -> str:
    """What an order loses against the recommended one, as far as their runs show."""
    if other["verdict"] != "pass":
        return _FAILURES.get(other["verdict"], "Could not be judged.")
    breaks, share = other["breaks"] - recipe["breaks"], other["compiled_share"]
    costs = {
        "nothing is sharded": other["held_share"] > max(0.99, recipe["held_share"]),
        "the checkpoint's keys do not fit the plain model": other["checkpoint_loads"] is False,
        f"adds {breaks} graph break{'s' * (breaks > 1)}": breaks > 0,
        f"only {share:.0%} of the parameters run compiled": share < recipe["compiled_share"] - 0.02,
    }
    found = [words for words, applies in costs.items() if applies]
    return f"{'; '.join(found).capitalize()}." if found else "No cost was seen."


def _broken_on(stack: Page, directory: Path) -> list[str]:
    found = {
        release: sweep.find(recipe=stack.recipe, name=stack.check)
        for release, sweep in releases(directory).items()
    }
    return [release for release, one in found.items() if one and one["verdict"] != "pass"]


def _badges(stack: Page, name: str, cpu: Sweep, gpu: Sweep) -> str:
    on_cpu, on_gpu = (sweep.find(recipe=stack.recipe, name=name) for sweep in (cpu, gpu))
    shown = [badge(on_cpu["verdict"] if on_cpu else "not run")]
    shown += [badge("wrong keys")] if on_cpu and on_cpu["checkpoint_loads"] is False else []
    if on_gpu:
        shown.append(badge(on_gpu["verdict"], "GPUs: " if on_several_gpus(on_gpu) else "1 GPU: "))
    return " ".join(shown)


def _row(stack: Page, cpu: Sweep, gpu: Sweep, directory: Path) -> str:
    recipe = cpu.find(recipe=stack.recipe, name=stack.check)
    heading = f"**{link(stack.title, stack.recipe)}**{{ #row-{stack.recipe} }} "
    heading += _badges(stack, stack.check, cpu, gpu)
    for release in _broken_on(stack, directory):
        heading += f" [{badge('breaks', after=f' on torch {release}')}](versions.md#what-changed)"
    others = []
    for name in stack.others:
        other = cpu.find(recipe=stack.recipe, name=name)
        words = cost(other, recipe) if other and recipe else ""
        others.append(f"- {label(stack.recipe, name)}<br>{_badges(stack, name, cpu, gpu)} {words}")
    script = f"[{stack.recipe}.py](examples/{stack.recipe}.py){{ download }}"
    cells = [
        f"{heading}\n\n```python\n{snippet(stack.recipe)}```\n\nThe whole script: {script}",
        "\n".join(others),
    ]
    return "".join(f'<td markdown="block">\n\n{cell}\n\n</td>\n' for cell in cells)


def _sources(directory: Path) -> str:
    return (
        f"The CPU verdicts come from {ran_on(load('recipes', directory=directory))}; XLA's from an "
        f"older torch.\n{gpu_statement(on_gpus(directory))}"
    )


def _group(stacks: list[Page], directory: Path) -> str:
    cpu, gpu = load("recipes", "xla", directory=directory), on_gpus(directory)
    rows = "".join(
        f'<tr markdown="block">\n{_row(stack, cpu, gpu, directory)}</tr>\n' for stack in stacks
    )
    return (
        '<table class="orders" markdown="block">\n'
        "<thead><tr><th>The order to use</th><th>What the other orders cost</th></tr></thead>\n"
        f'<tbody markdown="block">\n{rows}</tbody>\n</table>'
    )


def orders(directory: Path) -> str:
    """An index of the rows, and then a table for each group."""
    index = (
        f"- **{title}:** {', '.join(f'[{s.title}](#row-{s.recipe})' for s in stacks)}"
        for title, stacks in GROUPS.items()
    )
    tables = (f"## {title}\n\n{_group(stacks, directory)}" for title, stacks in GROUPS.items())
    return "\n\n".join(["\n".join(index), *tables, _sources(directory)])


def in_brief(directory: Path) -> str:
    cpu, rows = load("recipes", "xla", directory=directory), []
    for title, stack in ((title, one) for title, stacks in GROUPS.items() for one in stacks):
        if stack is GROUPS[title][0]:
            rows.append([f"**{title}**", "", "", ""])
        found = cpu.find(recipe=stack.recipe, name=stack.check)
        verdict = [found["verdict"].replace("_", " ") if found else "not run"]
        verdict += [f"**breaks on torch {release}**" for release in _broken_on(stack, directory)]
        order = recipes.find(stack.recipe).title.partition(": ")[2]
        script = f"[`{stack.recipe}.py`](examples/{stack.recipe}.py)"
        rows.append([link(stack.title, stack.recipe), order, script, "; ".join(verdict)])
    header = ("Stack, and its proof", "The order to use", "Whole script", "Verdict")
    return f"{table(header, rows)}\n\n{_sources(directory)}"
