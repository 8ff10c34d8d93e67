"""The core checks under each torch release, with the verdicts that changed marked."""

import re
from pathlib import Path

from labels import label, title
from markup import badge, link, table, text
from published import releases


def _without_lists(reason: str) -> str:
    """Some errors end in the type of every tensor that a graph saved."""
    return re.sub(r"(, got types)?:? \[<class .*", ".", reason, flags=re.DOTALL)


def versions(directory: Path) -> str:
    sweeps = releases(directory)
    changed, same, causes = [], [], []
    newest_first = (r for sweep in reversed(sweeps.values()) for r in sweep.results)
    for recipe, name in dict.fromkeys((r["recipe"], r["name"]) for r in newest_first):
        row = {release: sweep.find(recipe=recipe, name=name) for release, sweep in sweeps.items()}
        verdicts = [result["verdict"] if result else "not run" for result in row.values()]
        advised = " (recommended)" * any(r and r["recommended"] for r in row.values())
        words = f"{link(title(recipe), recipe)}: {label(recipe, name)}"
        if len(set(verdicts)) == 1:
            same.append([words + advised, badge(verdicts[0])])
            continue
        pairs = zip([verdicts[0], *verdicts], verdicts, strict=False)
        cells = (badge(now) if now == was else f"<mark>{badge(now)}</mark>" for was, now in pairs)
        changed.append([words + advised, *cells])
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
