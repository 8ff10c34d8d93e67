"""The tables of the speed page, from results/timings/ and from a published GPU sweep."""

import re
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from compile_cookbook.core.formats.timings import spread, within_noise
from compile_cookbook.report.result import Timing
from compile_cookbook.report.timing import plots
from compile_cookbook.report.timing import tables as report
from markup import table, text
from published import load
from speed_chart import Bar, chart

_MODELS = {"llama": "Llama", "resnet50": "ResNet-50", "small": "Small transformer", "vit": "ViT"}
_BASELINE = "eager DDP at its best"
# The benchmarks name a variant by its family, and then by its settings, which commas separate.
_FAMILIES = {
    "eager": "Eager",
    "recipe": "Compiled",
    "off": "Compiled without DDPOptimizer",
    "bound": "No communication (a limit, not an order)",
}
_SETTINGS = {
    r"cap ([\d.]+)": r"`bucket_cap_mb=\1`",
    r"caps (\S+) then (\S+)": r"`bucket_cap_mb_list=[\1, \2]`",
    "own layout": "`layout_optimization=False`",
    "per block": "block by block",
    "cpp_wrapper|python_reducer|sdpa": r"`\g<0>`",
}
_REGIONS = {
    "eager": "Eager",
    "whole model": "Compiling the whole model",
    "per block": "Compiling each block",
}


def _stored(directory: Path, pattern: str) -> list[Timing]:
    return [Timing.load(path) for path in sorted((directory.parent / "timings").glob(pattern))]


def _half(timing: Timing, first: int) -> Timing:
    variants = [
        replace(variant, links=[replace(on, seconds=on.seconds[first::2]) for on in variant.links])
        for variant in timing.variants
    ]
    return replace(timing, variants=variants)


def best(timing: Timing, family: str) -> str:
    """Return the family's fastest variant in the odd rounds.

    The page reports the even rounds, so that a variant's luck in being chosen is not in its figure.
    """
    names = [variant.name for variant in timing.variants if variant.name.split()[0] == family]
    odd = _half(timing, 0)
    return max(names, key=lambda name: statistics.median(odd.speed(name, timing.links[0])))


def _settings(name: str) -> str:
    """Return the settings in a variant's name, as a reader would write them."""
    words = name.partition(" ")[2] or "default settings"
    for pattern, replacement in _SETTINGS.items():
        words = re.sub(pattern, replacement, words)
    return words


def _in_words(name: str) -> str:
    family = _FAMILIES[name.split()[0]]
    return family if name == "bound" else f"{family}, {_settings(name)}"


@dataclass(frozen=True)
class _Tuning:
    """One model's timing, with its best eager variant as the baseline."""

    model: str
    whole: Timing
    eager: str
    compiled: str

    @property
    def reported(self) -> Timing:
        return _half(self.whole, 1)

    def speed(self, name: str, link: int = 0) -> list[float]:
        return self.reported.speed(name, self.whole.links[link], against=self.eager)


def _tunings(directory: Path) -> list[_Tuning]:
    return [
        _Tuning(_MODELS[timing.model], timing, best(timing, "eager"), best(timing, "recipe"))
        for timing in _stored(directory, "tuning.*.json")
    ]


def speed_chart(directory: Path) -> str:
    def bars(tuning: _Tuning) -> list[Bar]:
        chosen = [
            ("Eager, default settings", "eager", 'fill="#8c959f"'),
            ("Compiled, default settings", "recipe", plots.ORDER),
            ("Eager, at its best", tuning.eager, 'fill="#8c959f"'),
            ("Compiled, at its best", tuning.compiled, plots.RECOMMENDED),
            ("Limit: no communication", "bound", plots.LIMIT),
        ]
        return [
            Bar(title, statistics.median(tuning.speed(name)), paint)
            for title, name, paint in chosen
        ]

    groups = {tuning.model: bars(tuning) for tuning in _tunings(directory)}
    return chart(groups, f"{_BASELINE}, on 2 CPU ranks")


def speed_by_model(directory: Path) -> str:
    rows = []
    for tuning in _tunings(directory):
        speeds = tuning.speed(tuning.compiled)
        figure = spread(speeds) + (", a tie" if within_noise(speeds) else "")
        rows.append([tuning.model, figure, _settings(tuning.compiled), _settings(tuning.eager)])
    header = ["Model", f"Compiled speed over {_BASELINE}", "Best compiled", "Best eager"]
    return table(header, rows)


def causes(directory: Path) -> str:
    """The Llama's step, as each experiment takes one more cost away."""
    (tuned,) = _stored(directory, "tuning.llama.json")
    experiments = {
        "The last bucket's all-reduce": _stored(directory, "causes.no_last_bucket.json")[0],
        "The all-reduces that overlap": _stored(directory, "causes.no_all_reduce.json")[0],
        "DDP's copies, and the cuts in the graph": tuned,
    }
    rows, before = [], 1.0
    for cause, timing in experiments.items():
        left = timing.speed("recipe tuned", timing.links[0], against=timing.bound)
        rows.append([cause, spread(left), f"{before - statistics.median(left):.0%}"])
        before = statistics.median(left)
    header = [
        "Taken away, in turn",
        "Time left, over the tuned compiled step",
        "Share of that step",
    ]
    return table(header, rows)


def _about(timing: Timing) -> str:
    sentences = [f"{report.setup(timing)}.", report.communication(timing, timing.links[0])]
    return f"Setup: {text(' '.join([*sentences, *report.remarks(timing)]))}"


def _every_setting(tuning: _Tuning) -> str:
    timing, rows = tuning.reported, []
    steps = report.speeds(timing, timing.links[0])[1:]
    for variant, (_, _, step, overlapped) in zip(timing.variants, steps, strict=True):
        slow, fast = (spread(tuning.speed(variant.name, link)) for link in (0, 1))
        if variant.name == tuning.eager:
            slow = fast = "the baseline"
        elif variant.name == tuning.compiled:
            slow = "[the best compiled](#what-compiling-gains)"
        rows.append([_in_words(variant.name), slow, step, overlapped, fast])
    speed = f"Speed over {_BASELINE}"
    header = ["Variant", f"{speed}, {timing.links[0]}", "Step", "Overlapped", f"{speed}, fast link"]
    return f"### {tuning.model}\n\n{_about(tuning.whole)}\n\n{table(header, rows)}"


def tuning(directory: Path) -> str:
    return "\n\n".join(map(_every_setting, _tunings(directory)))


def fsdp2(directory: Path) -> str:
    (timing,) = _stored(directory, "regions.fsdp2.json")
    names = [_REGIONS[variant.name] for variant in timing.variants]
    slow, fast = (report.speeds(timing, link)[1:] for link in timing.links)
    # "Overlapped" is left out. On a CPU, FSDP waits inside its hooks, where a trace cannot tell
    # waiting from computing.
    speeds = [[n, a[1], a[2], b[1]] for n, a, b in zip(names, slow, fast, strict=True)]
    speed = "Speed over eager FSDP2"
    header = ["Order", f"{speed}, {timing.links[0]}", "Step", f"{speed}, fast link"]
    cost_header, *costs = report.costs(timing)
    costs = [[name, *row[1:]] for name, row in zip(names, costs, strict=True)]
    return "\n\n".join([_about(timing), table(header, speeds), table(cost_header, costs)])


def depth(directory: Path) -> str:
    found = sorted(_stored(directory, "regions.depth*.json"), key=lambda timing: len(timing.name))
    rows = [
        [timing.name.removeprefix("depth"), _REGIONS[variant.name], *row[1:4]]
        for timing in found
        for variant, row in zip(timing.variants, report.costs(timing)[1:], strict=True)
    ]
    header = ["Blocks", *report.costs(found[0])[0][:4]]
    return f"Each figure is one run, on {text(found[0].hardware)}.\n\n{table(header, rows)}"


def gpu_speed(directory: Path) -> str:
    found = [t for t in load("gpu", directory=directory).timings if t.device == "cuda"]
    if not found:
        return "**No speed has been measured on a GPU.**"
    titles = {v.name: report.row_title(t, v) for t in found for v in t.variants[1:]}
    rows = []
    for timing in sorted(found, key=lambda t: (t.model, t.world_size, t.batch_size)):
        link, timed = timing.links[0], {variant.name for variant in timing.variants}
        cells = [spread(timing.speed(n, link)) if n in timed else "not timed" for n in titles]
        size = map(text, (timing.model, timing.world_size, timing.batch_size))
        rows.append([*size, report.speeds(timing, link)[1][2], *cells])
    header = ["Model", "World size", "Batch", "Eager DDP's step", *titles.values()]
    hardware = " and ".join(dict.fromkeys(timing.hardware for timing in found))
    return f"Each ratio is the speed over eager DDP, on {text(hardware)}.\n\n{table(header, rows)}"
