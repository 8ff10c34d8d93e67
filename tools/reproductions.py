"""The scripts on the troubleshooting page. Each shows a fault, and with `--fix` its cure."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import chdir
from pathlib import Path

from compile_cookbook import Result
from compile_cookbook.core.system.files import write_atomic
from compile_cookbook.report import facts
from markup import text

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "docs" / "reproductions"
RESULTS = ROOT / "results" / "reproductions.json"
_HANGS = {"barrier_on_one_rank": 20}  # Seconds.


def names() -> list[str]:
    return sorted(path.stem for path in SCRIPTS.glob("*.py"))


def source(name: str) -> str:
    return (SCRIPTS / f"{name}.py").read_text(encoding="utf-8")


def digest(name: str) -> str:
    return hashlib.sha256(source(name).encode()).hexdigest()[:16]


def run(name: str, check: Callable[..., Result]) -> tuple[Result, Result]:
    with chdir(SCRIPTS):
        return check(f"{name}.py", timeout=_HANGS.get(name, 300)), check(f"{name}.py", ["--fix"])


def outcome(result: Result) -> dict[str, object]:
    """A result with a warning is shown by that warning."""
    warning = result.warnings[0] if result.warnings else None
    return {
        "verdict": facts.outcome(result),
        "reason": warning.message if warning else result.reason,
        "troubleshooting": (warning or result).troubleshooting,
        "versions": result.versions,
    }


def shown(name: str) -> str:
    stored = json.loads(RESULTS.read_bytes())[name]
    broken, fixed = stored["broken"], stored["fixed"]
    return (
        f"```python\n{source(name)}```\n\n"
        f"- [`{name}.py`](reproductions/{name}.py): **{text(broken['verdict'])}**. "
        f"{text(broken['reason'])}\n"
        f"- With `--fix`: **{text(fixed['verdict'])}**, on two CPU ranks and torch "
        f"{text(fixed['versions']['torch'].partition('+')[0])}."
    )


def refresh(only: Sequence[str] = ()) -> None:
    """Run the scripts again and store their outcomes. With `only`, the others keep theirs."""
    from compile_cookbook.script.check import run_request
    from compile_cookbook.script.request import ScriptRequest

    def check(script: str, args: Sequence[str] = (), timeout: float = 300) -> Result:
        request = ScriptRequest.of(script, args, steps=3, timeout=timeout)
        return run_request(request)

    stored = json.loads(RESULTS.read_bytes()) if only else {}
    for name in only or names():
        broken, fixed = map(outcome, run(name, check))
        stored[name] = {"source": digest(name), "broken": broken, "fixed": fixed}
        print(f"{name}: {broken['verdict']}, and with the fix: {fixed['verdict']}")
    write_atomic(RESULTS, f"{json.dumps(stored, indent=1)}\n".encode())
