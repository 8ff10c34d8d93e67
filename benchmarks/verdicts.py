"""Check every script of tests/verdict_cases.py, and count faults, causes and false alarms."""

import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import publish, spread

sys.path.append(str(Path(__file__).parents[1] / "tests"))
cases, scripts = map(importlib.import_module, ("verdict_cases", "user_scripts"))


def measure(case: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result = case.run(scripts.check, Path(folder))
    return {
        "verdict": result.verdict,
        "warnings": [warning.kind for warning in result.warnings],
        "as_expected": case.is_reported(result),
        "cause_named": case.is_named(result) if case.cause else None,
        "runs": len(result.logs) // result.world_size,
        "narrowing_runs": result.cause and result.cause.runs,
    }


def main() -> None:
    faults, correct = (
        {name: measure(case) for name, case in table.items()}
        for table in (cases.FAULTS, cases.CORRECT)
    )
    totals = {
        "faulty_scripts": len(faults),
        "faults_reported": sum(one["as_expected"] for one in faults.values()),
        "causes_named": sum(one["cause_named"] for one in faults.values()),
        "narrowing_runs": spread([n for one in faults.values() if (n := one["narrowing_runs"])]),
        "correct_scripts": len(correct),
        "false_alarms": sum(not one["as_expected"] for one in correct.values()),
    }
    publish("verdicts", {**totals, "scripts": faults | correct})


if __name__ == "__main__":
    main()
