"""Markdown tables from the published sweeps. A page asks for one with `<!-- table: NAME -->`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from compile_cookbook import recipes
from published import SWEEPS, Sweep, load
from stacks import STACKS

Found = dict[str, Any] | None

_CONFIGURATIONS = [
    ("eager", False),
    ("aot_eager", False),
    ("aot_eager", True),
    ("inductor", False),
    ("inductor", True),
]
_NO_GPU = "**Multi-GPU has not been run, and neither has a single GPU.**"


def _text(value: object) -> str:
    """An error message is text, whatever Markdown or HTML it holds."""
    return re.sub(r"[&<>|`*_\[\]\\{}$]", lambda m: f"&#{ord(m[0])};", " ".join(str(value).split()))


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def _verdict(result: Found) -> str:
    if result is None:
        return "not run"
    verdict = result["verdict"].replace("_", " ")
    if verdict != "pass":
        return f"**{verdict}**"
    return "pass, **wrong keys**" if result["checkpoint"].startswith("does not") else "pass"


def _link(title: str, recipe: str) -> str:
    path = recipes.find(recipe).path
    return f"[{title}](notebooks/{path.parent.name}/{path.name})"


def _ran_on(sweep: Sweep) -> str:
    def distinct(values: Iterable[str]) -> str:
        return " and ".join(map(_text, dict.fromkeys(values)))

    hardware = distinct(result["hardware"] for result in sweep.results)
    torch = distinct(result["versions"]["torch"].partition("+")[0] for result in sweep.results)
    return f"{hardware}, torch {torch}"


def _on_gpus(directory: Path) -> Sweep:
    sweep = load("gpu", directory=directory)
    return Sweep([r for r in sweep.results if r["device"] == "cuda"], sweep.problems)


def orders(directory: Path) -> str:
    cpu, gpu = load("recipes", "xla", directory=directory), _on_gpus(directory)

    def verdicts(recipe: str, name: str) -> str:
        found, on_gpu = (sweep.find(recipe=recipe, name=name) for sweep in (cpu, gpu))
        return _verdict(found) + (f" (GPU: {_verdict(on_gpu)})" if gpu.results else "")

    rows = [
        (
            _link(stack.title, stack.recipe),
            f"`{stack.order}`<br>verdict: {verdicts(stack.recipe, stack.check)}",
            "<br>".join(
                f"{label}: {verdicts(stack.recipe, name)}" for name, label in stack.others.items()
            ),
        )
        for stack in STACKS
    ]
    where = f"The GPU verdicts come from {_ran_on(gpu)}." if gpu.results else _NO_GPU
    return (
        f"{_table(('Stack, and its proof', 'The order to use', 'The other orders'), rows)}\n\n"
        f'"Wrong keys" means that it trains correctly, and its checkpoint does not load into the '
        f"plain model. Only the integration rows test that.\n"
        f"The CPU verdicts come from {_ran_on(load('recipes', directory=directory))}"
        f"; XLA's from an older torch.\n{where}"
    )


def _only_with_the_split(result: dict[str, Any], sweep: Sweep) -> bool:
    off = sweep.find(model=result["model"], backend=result["backend"], optimize_ddp=False)
    return bool(
        result["optimize_ddp"] and result["verdict"] != "pass" and off and off["verdict"] == "pass"
    )


def _accuracy(sweep: Sweep) -> str:
    def cell(result: Found) -> str:
        if result is None:
            return "not run"
        pieces = f", {result['pieces']} pieces" if result["pieces"] > 1 else ""
        unique = ", **only with DDPOptimizer**" if _only_with_the_split(result, sweep) else ""
        return _verdict(result) + pieces + unique

    kinds = {"pass": "Pass", "error": "Fail to run", "timeout": "Fail to run"}
    kinds["mismatch"] = "Fail accuracy"
    models = list(dict.fromkeys(result["model"] for result in sweep.results))
    names = [f"{backend}, {'on' if on else 'off'}" for backend, on in _CONFIGURATIONS]
    grid = [
        [sweep.find(model=m, backend=b, optimize_ddp=o) for m in models] for b, o in _CONFIGURATIONS
    ]
    columns = ["Pass", "Fail to run", "Fail accuracy", "Not judged", "Only with DDPOptimizer"]
    counts = []
    for name, row in zip(names, grid, strict=True):
        tally = Counter(kinds.get(r["verdict"] if r else "", "Not judged") for r in row)
        tally[columns[-1]] = sum(bool(r and _only_with_the_split(r, sweep)) for r in row)
        counts.append([name, *(str(tally[column]) for column in columns)])
    by_model = [[_text(m), *(cell(row[i]) for row in grid)] for i, m in enumerate(models)]
    causes = [
        f"- {_text(r['model'])}, {name}: {_text(r['reason'])}"
        for name, row in zip(names, grid, strict=True)
        for r in row
        if r and r["verdict"] != "pass"
    ]
    causes += [f"- {_text(k)}: {_text(v)}" for k, v in sweep.problems.items() if "real_models" in k]
    sizes = dict.fromkeys(n for r in sweep.results for n in r["notes"] if n.startswith("On a CPU"))
    wider = [
        f"{_text(r['model'])} ({name})"
        for name, row in zip(names, grid, strict=True)
        for r in row
        if r and any("allowance is wider" in note for note in r["notes"])
    ]
    parts = [
        f"On {_ran_on(sweep)}.",
        _table(["Backend, `optimize_ddp`", *columns], counts),
        _table(["Model", *names], by_model),
        "\n".join(causes),
        f"These passed with the wider allowance for a ReLU's kink: {', '.join(wider)}."
        * bool(wider),
        "\n".join(f"- {_text(size)}" for size in sizes),
    ]
    return "\n\n".join(filter(None, parts))


def accuracy(directory: Path) -> str:
    gpu = _on_gpus(directory)
    gpu = Sweep([r for r in gpu.results if r["recipe"] == "real_models"], gpu.problems)
    return (
        f"## On CPUs\n\n{_accuracy(load('accuracy', directory=directory))}\n\n"
        f"## On GPUs\n\n{_accuracy(gpu) if gpu.results else _NO_GPU}"
    )


_TABLES: dict[str, Callable[[Path], str]] = {
    "orders": orders,
    "accuracy": accuracy,
}


def fill(markdown: str, directory: Path = SWEEPS) -> str:
    """Put each table between its marker and `<!-- end -->`, in place of what stood there."""
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{_TABLES[match[2]](directory)}\n\n{match[3]}",
        markdown,
        flags=re.DOTALL,
    )
