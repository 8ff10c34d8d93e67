"""Saying what a table's results ran on, and what has not been run."""

from collections.abc import Iterable
from typing import Any

from markup import text
from published import Sweep


def _distinct(values: Iterable[str]) -> str:
    return " and ".join(map(text, dict.fromkeys(values)))


def ran_on(sweep: Sweep) -> str:
    hardware = _distinct(result["hardware"] for result in sweep.results)
    torch = _distinct(result["versions"]["torch"].partition("+")[0] for result in sweep.results)
    return f"{hardware}, torch {torch}"


def on_several_gpus(result: dict[str, Any]) -> bool:
    """Ranks on gloo may share one."""
    return not result["hardware"].startswith("1 ×")


def gpu_statement(gpu: Sweep) -> str:
    if not gpu.results:
        return "**Multi-GPU has not been run, and neither has a single GPU.**"
    several = any(map(on_several_gpus, gpu.results))
    missing = "" if several else " **Multi-GPU has not been run.**"
    return f"The GPU verdicts come from {ran_on(gpu)}.{missing}"
