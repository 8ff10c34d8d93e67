"""The tables of the speed page, from results/timings/ and from a published GPU sweep."""

import statistics
from dataclasses import replace
from pathlib import Path

from compile_cookbook.core.formats.timings import spread
from compile_cookbook.report.result import Timing
from compile_cookbook.report.timing import tables as report
from markup import table, text
from published import load

_TARGETS = {"off": 1.3, "eager": 1.15, "bound": 0.9}


def _stored(directory: Path, pattern: str) -> list[Timing]:
    return [Timing.load(path) for path in sorted((directory.parent / "timings").glob(pattern))]


def _rows(rows: list[list[str]]) -> str:
    return table(map(text, rows[0]), (map(text, row) for row in rows[1:]))


def _half(timing: Timing, first: int) -> Timing:
    variants = [
        replace(variant, links=[replace(on, seconds=on.seconds[first::2]) for on in variant.links])
        for variant in timing.variants
    ]
    return replace(timing, variants=variants)


def best(timing: Timing, family: str) -> str:
    """Chosen on the odd rounds, so that the even ones give a figure that luck has not picked."""
    names = [variant.name for variant in timing.variants if variant.name.split()[0] == family]
    odd = _half(timing, 0)
    return max(names, key=lambda name: statistics.median(odd.speed(name, timing.links[0])))


def _tuned(directory: Path) -> list[Timing]:
    return _stored(directory, "tuning.*.json")


def targets(directory: Path) -> str:
    rows = []
    for timing in _tuned(directory):
        link, recipe, cells = timing.links[0], best(timing, "recipe"), []
        for family, target in _TARGETS.items():
            speeds = _half(timing, 1).speed(recipe, link, against=best(timing, family))
            outcome = "met" if statistics.median(speeds) >= target else "**missed**"
            cells.append(f"{spread(speeds)}<br>{outcome}")
        chosen = f"{text(recipe)}<br>{text(best(timing, 'eager'))}"
        size = f"`{timing.model}`, batch {timing.batch_size}<br>{timing.communication(link):.2f}"
        rows.append([size, chosen, *cells])
    names = ("`optimize_ddp=False`", "eager", "no communication")
    goals = [f"Over {n}<br>target {t:.2f}" for n, t in zip(names, _TARGETS.values(), strict=True)]
    return table(["Model, and all-reduce over compute", "Best settings", *goals], rows)


def causes(directory: Path) -> str:
    """The Llama's step, as each experiment takes one more cost away."""
    (tuned,) = _stored(directory, "tuning.llama.json")
    experiments = {
        "The last bucket's all-reduce": _stored(directory, "causes.no_last_bucket.json")[0],
        "The all-reduces that overlap": _stored(directory, "causes.no_all_reduce.json")[0],
        "DDP's copies, and the split into pieces": tuned,
    }
    rows, before = [], 1.0
    for cause, timing in experiments.items():
        left = timing.speed("recipe tuned", timing.links[0], against=timing.bound)
        rows.append([cause, spread(left), f"{before - statistics.median(left):.0%}"])
        before = statistics.median(left)
    return table(["Taken away, in turn", "Step time left", "Its share of the step"], rows)


def _on_each_link(timing: Timing, overlapped: bool = True) -> str:
    first, *others = (report.speeds(timing, link) for link in timing.links)
    rows = [[*row, *(other[i][1] for other in others)] for i, row in enumerate(first)]
    rows[0][1] += f", {timing.links[0]}"
    rows[0][4:] = [f"Speed, {link}" for link in timing.links[1:]]
    rows = rows if overlapped else [[*row[:3], *row[4:]] for row in rows]
    remarks = [f"{name} is not timed: {why}" for name, why in timing.left_out.items()]
    lines = [f"{report.setup(timing)}.", *remarks, *timing.notes]
    return f"{text(' '.join(lines))}\n\n{_rows(rows)}"


def tuning(directory: Path) -> str:
    return "\n\n".join(f"### `{t.model}`\n\n{_on_each_link(t)}" for t in _tuned(directory))


def fsdp2(directory: Path) -> str:
    (timing,) = _stored(directory, "regions.fsdp2.json")
    # On a CPU, FSDP waits inside its hooks, where a trace cannot tell waiting from compute.
    return f"{_on_each_link(timing, overlapped=False)}\n\n{_rows(report.costs(timing))}"


def depth(directory: Path) -> str:
    found = sorted(_stored(directory, "regions.depth*.json"), key=lambda t: len(t.name))
    rows = [[t.name.removeprefix("depth"), *row[:4]] for t in found for row in report.costs(t)[1:]]
    heading = ["Blocks", *report.costs(found[0])[0][:4]]
    return f"One run each, on {text(found[0].hardware)}.\n\n{_rows([heading, *rows])}"


def gpu_speed(directory: Path) -> str:
    found = [t for t in load("gpu", directory=directory).timings if t.device == "cuda"]
    if not found:
        return "**No speed has been measured on a GPU.**"
    names = list(dict.fromkeys(variant.name for timing in found for variant in timing.variants[1:]))
    rows = [["Model", "World size", "Batch", "Eager's step", *names]]
    for timing in sorted(found, key=lambda t: (t.model, t.world_size, t.batch_size)):
        link, timed = timing.links[0], {variant.name for variant in timing.variants}
        cells = [spread(timing.speed(n, link)) if n in timed else "not timed" for n in names]
        size = map(str, (timing.model, timing.world_size, timing.batch_size))
        rows.append([*size, report.speeds(timing, link)[1][2], *cells])
    hardware = " and ".join(dict.fromkeys(timing.hardware for timing in found))
    return f"Speed over eager DDP, on {text(hardware)}.\n\n{_rows(rows)}"
