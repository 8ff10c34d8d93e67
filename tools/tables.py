"""Markdown tables from the published sweeps. A page asks for one with `<!-- table: NAME -->`."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import advice_table
import front_table
import reproductions
import speed_tables
import startup_tables
from compile_cookbook.core.formats.results import Note
from compile_cookbook.core.system.files import write_atomic
from labels import label, title
from markup import badge_of, link, table, text
from one_gpu_table import one_gpu
from provenance import gpu_statement, ran_on
from published import SWEEPS, Sweep, load, on_gpus
from version_table import versions

Found = dict[str, Any] | None

_CONFIGURATIONS = [
    ("eager", False),
    ("aot_eager", False),
    ("aot_eager", True),
    ("inductor", False),
    ("inductor", True),
]


def gpu_runs(directory: Path) -> str:
    """Every check that has a verdict from a GPU."""
    gpu = on_gpus(directory)
    rows = [
        (
            f"{link(title(r['recipe']), r['recipe'])}: {label(r['recipe'], r['name'])}",
            f"{r['world_size']} over {r['dist_backend']}",
            text(", ".join(r[key] for key in ("model", "backend", "mode", "precision"))),
            badge_of(r),
        )
        for r in gpu.results
    ]
    header = ("Check", "Ranks", "Settings", "Verdict")
    found = table(header, dict.fromkeys(rows)).replace(", default,", ",") if rows else ""
    return f"{gpu_statement(gpu)}\n\n{found}"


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
        return badge_of(result) + pieces + unique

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
    by_model = [[text(m), *(cell(row[i]) for row in grid)] for i, m in enumerate(models)]
    causes = [
        f"- {text(r['model'])}, {name}: {text(r['reason'])}"
        for name, row in zip(names, grid, strict=True)
        for r in row
        if r and r["verdict"] != "pass"
    ]
    causes += [f"- {text(k)}: {text(v)}" for k, v in sweep.problems.items() if "real_models" in k]
    sizes = dict.fromkeys(
        r["notes"][r["note_kinds"].index(Note.REDUCED_DEPTH)]
        for r in sweep.results
        if Note.REDUCED_DEPTH in r["note_kinds"]
    )
    wider = [
        f"{text(r['model'])} ({name})"
        for name, row in zip(names, grid, strict=True)
        for r in row
        if r and Note.WIDER_TOLERANCE in r["note_kinds"]
    ]
    parts = [
        f"On {ran_on(sweep)}.",
        table(["Backend, `optimize_ddp`", *columns], counts),
        table(["Model", *names], by_model),
        "\n".join(causes),
        f"These passed with [the wider tolerance for a ReLU](parity.md): {', '.join(wider)}."
        if wider
        else "",
        "\n".join(f"- {text(size)}" for size in sizes),
    ]
    return "\n\n".join(filter(None, parts))


def accuracy(directory: Path) -> str:
    gpu = on_gpus(directory)
    gpu = Sweep([r for r in gpu.results if r["recipe"] == "real_models"], gpu.problems)
    on_a_gpu = _accuracy(gpu) if gpu.results else "**This sweep has not been run on a GPU.**"
    return (
        f"## On CPUs\n\n{_accuracy(load('accuracy', directory=directory))}\n\n"
        f"## On GPUs\n\n{on_a_gpu}"
    )


_TABLES: dict[str, Callable[[Path], str]] = {
    "picker": front_table.picker,
    "orders": front_table.orders,
    "orders_in_brief": front_table.in_brief,
    "gpu_runs": gpu_runs,
    "one_gpu": one_gpu,
    "accuracy": accuracy,
    "versions": versions,
    "speed_chart": speed_tables.speed_chart,
    "speed_by_model": speed_tables.speed_by_model,
    "causes": speed_tables.causes,
    "tuning": speed_tables.tuning,
    "startup": startup_tables.startup,
    "restarts": startup_tables.restarts,
    "fsdp2": speed_tables.fsdp2,
    "depth": speed_tables.depth,
    "advice": advice_table.public_programs,
    "gpu_speed": speed_tables.gpu_speed,
}


def fill(markdown: str, directory: Path = SWEEPS) -> str:
    """Put each table between its marker and `<!-- end -->`, in place of what stood there."""

    def content(name: str) -> str:
        if name.startswith("picture_"):
            return front_table.picture(name.removeprefix("picture_"))
        return _TABLES[name](directory) if name in _TABLES else reproductions.shown(name)

    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{content(match[2])}\n\n{match[3]}",
        markdown,
        flags=re.DOTALL,
    )


def pages() -> list[Path]:
    """All but the two whose pictures and badges need the site. A clone has the README."""
    root = Path(__file__).parents[1]
    filled_by_the_site = {root / "docs/index.md", root / "docs/primer.md"}
    return [root / "README.md", *sorted(set(root.glob("docs/*.md")) - filled_by_the_site)]


def update_pages() -> None:
    """The tables are stored in the pages, so that they can be read in a clone."""
    for page in pages():
        stored = page.read_text(encoding="utf-8")
        if (current := fill(stored)) != stored:
            write_atomic(page, current.encode())


if __name__ == "__main__":
    update_pages()
