"""The core checks under each torch release, with the verdicts that changed marked."""

import re
from pathlib import Path

from markup import link, table, text
from published import load


def versions(directory: Path) -> str:
    found = [path.stem.removeprefix("torch-") for path in directory.glob("torch-*.json")]
    releases = sorted(found, key=lambda text: [int(n) for n in re.findall(r"\d+", text)])
    sweeps = [load(f"torch-{release}", directory=directory) for release in releases]
    changed, same, causes = [], [], []
    for recipe, name in dict.fromkeys(
        (r["recipe"], r["name"]) for s in sweeps[::-1] for r in s.results
    ):
        row = [sweep.find(recipe=recipe, name=name) for sweep in sweeps]
        verdicts = [result["verdict"].replace("_", " ") if result else "not run" for result in row]
        recommended = any(result and result["recommended"] for result in row)
        label = f"{link(recipe, recipe)}: {text(name)}{' (the recipe)' * recommended}"
        if len(set(verdicts)) == 1:
            same.append([label, verdicts[0]])
            continue
        pairs = zip([verdicts[0], *verdicts], verdicts, strict=False)
        changed.append(
            [label, *(now if now == was else f"<mark>{now}</mark>" for was, now in pairs)]
        )
        told: dict[str, list[str]] = {}
        for release, result in zip(releases, row, strict=True):
            if result and result["verdict"] != "pass":
                told.setdefault(result["reason"], []).append(release)
        causes += [
            f"- {recipe}, {text(name)}, on {', '.join(on)}: {text(why)}" for why, on in told.items()
        ]
    for release, sweep in zip(releases, sweeps, strict=True):
        causes += [f"- {text(k)}, on {release}: {text(v)}" for k, v in sweep.problems.items()]
    return "\n\n".join(
        [
            "## What changed",
            table(["Check", *releases], changed),
            "\n".join(causes),
            "## The same on every release",
            table(["Check", ", ".join(releases)], same),
        ]
    )
