"""Run the scripts on the troubleshooting page, store what they do, and show them as Markdown.

A reproduction is a faulty script, NAME.py, with its fix in NAME.diff. Both versions are given to
the script check. A measurement is a script in measurements/, whose printed output is stored.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from typing import Any

from compile_cookbook import Result
from compile_cookbook.core.system.files import write_atomic
from compile_cookbook.report import facts
from markup import text

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "docs" / "reproductions"
MEASUREMENTS = SCRIPTS / "measurements"
RESULTS = ROOT / "results" / "reproductions.json"
_TIMEOUT_S = 300
_TIMEOUT_OF_A_HANG_S = {"barrier_on_one_rank": 20}


def names() -> list[str]:
    return sorted(path.stem for path in SCRIPTS.glob("*.py"))


def measurements() -> list[str]:
    return sorted(path.stem for path in MEASUREMENTS.glob("*.py"))


def _script(name: str) -> Path:
    return (MEASUREMENTS if name in measurements() else SCRIPTS) / f"{name}.py"


def source(name: str) -> str:
    return _script(name).read_text(encoding="utf-8")


def fix(name: str) -> str:
    return (SCRIPTS / f"{name}.diff").read_text(encoding="utf-8")


def apply_diff(script: str, diff: str) -> str:
    """Apply a diff of one hunk. It has no header, so its old lines must say where it goes."""
    lines = diff.splitlines()
    if not all(line.startswith((" ", "-", "+")) for line in lines):
        raise ValueError(f"Each line of a fix must start with a space, - or +:\n{diff}")
    old, new = ("".join(f"\n{line[1:]}" for line in lines if line[0] != sign) for sign in "+-")
    if f"\n{script}".count(f"{old}\n") != 1:
        raise ValueError(f"The old lines of a fix must be in its script exactly once:\n{diff}")
    return f"\n{script}".replace(f"{old}\n", f"{new}\n")[1:]


def digest(name: str) -> str:
    """Identify the code that a stored result came from, including the fix."""
    code = source(name) if name in measurements() else source(name) + fix(name)
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def run(name: str, check: Callable[..., Result]) -> tuple[Result, Result]:
    """Check the faulty script, and then a copy of it with the fix applied."""
    script, fixed = f"{name}.py", apply_diff(source(name), fix(name))
    with chdir(SCRIPTS):
        broken = check(script, timeout=_TIMEOUT_OF_A_HANG_S.get(name, _TIMEOUT_S))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path(script).write_text(fixed, encoding="utf-8")
        return broken, check(script, timeout=_TIMEOUT_S)


def measure(name: str) -> str:
    """Run a measurement in one process, and return what it prints."""
    command = [sys.executable, str(_script(name))]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def outcome(result: Result) -> dict[str, object]:
    """Return what is stored of a result. If it has a warning, the warning gives the reason."""
    warning = result.warnings[0] if result.warnings else None
    return {
        "verdict": facts.outcome(result),
        "reason": warning.message if warning else result.reason,
        "troubleshooting": (warning or result).troubleshooting,
        "versions": result.versions,
    }


def _torch_release(stored: dict[str, Any]) -> str:
    return text(stored["versions"]["torch"].partition("+")[0])


def _folded(name: str, summary: str, report: str) -> str:
    link = f"[`{name}.py`]({_script(name).relative_to(SCRIPTS.parent).as_posix()})"
    return (
        f'<details class="run" markdown="1">\n<summary>{summary}</summary>\n\n'
        f"```python\n{source(name)}```\n\nYou can download {link}. {report}\n\n</details>"
    )


def shown(name: str) -> str:
    """Return the fix or the measured output, followed by the whole script in a fold."""
    stored = json.loads(RESULTS.read_bytes())[name]
    if name in measurements():
        ran = f"It ran in one process on a CPU, with torch {_torch_release(stored)}."
        script = _folded(name, "The script that printed this", ran)
        return f"```text\n{stored['output']}```\n\n{script}"
    broken, fixed = stored["broken"], stored["fixed"]
    report = (
        f"On two CPU ranks with torch {_torch_release(fixed)}, the script check gives it the "
        f"verdict **{text(broken['verdict'])}**, and says:\n\n> {text(broken['reason'])}\n\n"
        f"With the change above, the verdict is **{text(fixed['verdict'])}**."
    )
    return f"```diff\n{fix(name)}```\n\n{_folded(name, 'A whole script with this fault', report)}"


def _run_again(name: str) -> dict[str, object]:
    from compile_cookbook.script.check import run_request
    from compile_cookbook.script.request import ScriptRequest

    def check(script: str, timeout: float) -> Result:
        return run_request(ScriptRequest.of(script, (), steps=3, timeout=timeout))

    if name in measurements():
        output = measure(name)
        print(f"{name}:\n{output}", end="", flush=True)
        return {"output": output, "versions": {"torch": version("torch")}}
    broken, fixed = map(outcome, run(name, check))
    print(f"{name}: {broken['verdict']}, and with the fix: {fixed['verdict']}", flush=True)
    return {"broken": broken, "fixed": fixed}


def refresh(only: Sequence[str] = ()) -> None:
    """Run the scripts again, or `only` some of them, and store each result when it is known."""
    known = [*names(), *measurements()]
    for name in only or known:
        result = {"source": digest(name), **_run_again(name)}
        stored = json.loads(RESULTS.read_bytes()) | {name: result}
        kept = {one: stored[one] for one in known if one in stored}
        write_atomic(RESULTS, f"{json.dumps(kept, indent=1)}\n".encode())
