"""Run each sharded page at another world size and in bf16, and list the verdicts that change."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import publish
from compile_cookbook import Result
from compile_cookbook.commands import recipes

WORLD_SIZES = {
    "fsdp2": 4,
    "fsdp1": 3,
    "checkpoints": 3,
    "tensor_parallel": 4,
    "ddp_tp": 8,
    "fsdp_tp": 8,
}
STEPS = 2


def stored_verdicts(name: str) -> dict[str, str]:
    cells = json.loads(recipes.find(name).path.read_bytes())["cells"]
    tagged = (cell for cell in cells if "verdict" in cell["metadata"].get("tags", []))
    text = "".join("".join(output["text"]) for cell in tagged for output in cell["outputs"])
    return dict(line.split(": ") for line in text.splitlines())


def run(name: str, parameter: str, value: object) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as out:
        command = [str(Path(sys.executable).with_name("compile-cookbook")), "run", name]
        for key, setting in {"device": "cpu", "steps": STEPS, parameter: value}.items():
            command += ["-p", key, str(setting)]
        status = subprocess.run([*command, "--out", out], stdout=sys.stderr).returncode
        results = [Result.load(path) for path in sorted(Path(out).glob("*/*.json"))]
    stored = stored_verdicts(name)
    return {
        "recipe": name,
        parameter: value,
        "exit_status": status,
        "checks": len(results),
        "recommended": {result.name: result.verdict for result in results if result.recommended},
        "changed": {
            r.name: f"{r.verdict}: {r.reason}" for r in results if r.verdict != stored[r.name]
        },
    }


if __name__ == "__main__":
    grid: list[tuple[str, str, object]] = [(name, "precision", "bf16") for name in WORLD_SIZES]
    grid += [(name, "world_size", size) for name, size in WORLD_SIZES.items()]
    runs = []
    for cell in grid:  # Stored as it goes, since the whole takes long.
        runs.append(run(*cell))
        publish("other_settings", {"backend": "inductor", "steps": STEPS, "runs": runs})
    sys.exit(1 if any(one["exit_status"] for one in runs) else 0)
