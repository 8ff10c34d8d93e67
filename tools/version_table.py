"""The core checks under each torch release, with the verdicts that changed marked."""

import re
from pathlib import Path

from labels import label, title
from markup import badge_of, link, table, text
from published import Digest, releases


def _without_lists(reason: str) -> str:
    """Some errors end in the type of every tensor that a graph saved."""
    return re.sub(r"(, got types)?:? \[<class .*", ".", reason, flags=re.DOTALL)


def _marked(row: list[Digest | None]) -> list[str]:
    """Highlight each result that differs from that of the last release which ran the check."""
    cells, last = [], None
    for result in row:
        differs = result is not None and last is not None and _outcome(last) != _outcome(result)
        cells.append(f"<mark>{badge_of(result)}</mark>" if differs else badge_of(result))
        last = result or last
    return cells


def _outcome(result: Digest) -> tuple[str, bool]:
    return result["verdict"], result["verdict"] == "pass" and bool(result["warnings"])


def versions(directory: Path) -> str:
    sweeps = releases(directory)
    changed, same, causes = [], [], []
    newest_first = (r for sweep in reversed(sweeps.values()) for r in sweep.results)
    for recipe, name in dict.fromkeys((r["recipe"], r["name"]) for r in newest_first):
        row = {release: sweep.find(recipe=recipe, name=name) for release, sweep in sweeps.items()}
        ran = {release: result for release, result in row.items() if result}
        words = f"{link(title(recipe), recipe)}: {label(recipe, name)}"
        if len(set(map(_outcome, ran.values()))) == 1:
            only_on = f" (run only on {', '.join(ran)})" if len(ran) < len(row) else ""
            same.append([words, badge_of([*ran.values()][-1]) + only_on])
            continue
        changed.append([words, *_marked(list(row.values()))])
        told: dict[str, list[str]] = {}
        for release, result in ran.items():
            if result["verdict"] != "pass":
                told.setdefault(_without_lists(result["reason"]), []).append(release)
        causes += [f"- {words}, on {', '.join(on)}. {text(why)}" for why, on in told.items()]
    for release, sweep in sweeps.items():
        causes += [f"- {text(k)}, on {release}: {text(v)}" for k, v in sweep.problems.items()]
    return "\n\n".join(
        [
            "## What changed",
            table(["Check", *sweeps], changed),
            "\n".join(causes),
            "## The same on every release",
            table(["Check", ", ".join(sweeps)], same),
        ]
    )
