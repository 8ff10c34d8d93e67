"""The core checks under each torch release, with the verdicts that changed marked."""

import re
from pathlib import Path

from labels import label, title
from markup import badge, link, table, text
from published import releases

_NOT_RUN = "not run"


def _without_lists(reason: str) -> str:
    """Some errors end in the type of every tensor that a graph saved."""
    return re.sub(r"(, got types)?:? \[<class .*", ".", reason, flags=re.DOTALL)


def _marked(verdicts: list[str]) -> list[str]:
    """Highlights each verdict that differs from that of the last release which ran the check."""
    cells, last = [], None
    for verdict in verdicts:
        differs = verdict != _NOT_RUN and last not in (None, verdict)
        cells.append(f"<mark>{badge(verdict)}</mark>" if differs else badge(verdict))
        last = last if verdict == _NOT_RUN else verdict
    return cells


def versions(directory: Path) -> str:
    sweeps = releases(directory)
    changed, same, causes = [], [], []
    newest_first = (r for sweep in reversed(sweeps.values()) for r in sweep.results)
    for recipe, name in dict.fromkeys((r["recipe"], r["name"]) for r in newest_first):
        row = {release: sweep.find(recipe=recipe, name=name) for release, sweep in sweeps.items()}
        verdicts = [result["verdict"] if result else _NOT_RUN for result in row.values()]
        advised = " (recommended)" * any(r and r["recommended"] for r in row.values())
        words = f"{link(title(recipe), recipe)}: {label(recipe, name)}"
        if len(set(verdicts)) == 1:
            same.append([words + advised, badge(verdicts[0])])
            continue
        if len(set(verdicts) - {_NOT_RUN}) == 1:
            ran = [release for release, result in row.items() if result]
            verdict = next(verdict for verdict in verdicts if verdict != _NOT_RUN)
            same.append([words + advised, f"{badge(verdict)} (run only on {', '.join(ran)})"])
            continue
        changed.append([words + advised, *_marked(verdicts)])
        told: dict[str, list[str]] = {}
        for release, result in row.items():
            if result and result["verdict"] != "pass":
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
