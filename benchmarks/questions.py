"""How many of a check's questions it can answer about the scripts in examples/.

Each script takes its CUDA branch, on CPU ranks with CUDA emulated. To save time, it is checked as a
copy in which `aot_eager` is torch.compile's default backend.
"""

import argparse
import contextlib
import json
import re
import tempfile
from pathlib import Path

from common import RESULTS, publish
from compile_cookbook import check_script

EXAMPLES = Path(__file__).parents[1] / "examples"
# Ray's example must run in a network namespace, and XLA's in an environment with an older torch.
LEFT_OUT = ("train_ray_train", "train_xla")
_MAIN = "def main() -> None:\n"
_AOT_EAGER = '    __import__("torch").compiler.set_default_backend("aot_eager")\n'


def answers(script: Path) -> dict[str, object]:
    source = script.read_text(encoding="utf-8")
    ranks = int(re.findall(r"--nproc-per-node=(\d)", source)[0])
    arguments = re.findall(rf"{script.name}(.*)", source)[0].split()  # Those of its launch line.
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path(script.name).write_text(source.replace(_MAIN, _MAIN + _AOT_EAGER), encoding="utf-8")
        result = check_script(script.name, arguments, world_size=ranks, device="cpu")
    print(repr(result), flush=True)
    statuses = {line.question.value: line.status for line in result.checklist}
    return {"verdict": result.verdict, **statuses}


if __name__ == "__main__":
    scripts = {one.stem: one for one in sorted(EXAMPLES.glob("*.py")) if one.stem not in LEFT_OUT}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="check only these, and keep the other results")
    found = {name: answers(scripts[name]) for name in parser.parse_args().names or scripts}
    path = RESULTS / "benchmarks" / "questions.json"
    stored = json.loads(path.read_bytes())["examples"] if path.exists() else {}
    publish("questions", {"examples": dict(sorted((stored | found).items()))})
