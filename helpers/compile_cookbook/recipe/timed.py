"""Running one timing: choosing the checks that can be timed together, and launching them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core import torch_private
from ..core.errors import CheckFailed, UsageError, unknown
from ..core.formats.results import Note
from ..core.formats.timings import Variant
from ..core.seeding import seed_all
from ..core.settings import Settings
from ..launch.client import Launcher
from ..launch.in_rank.worker import own_rank
from ..launch.machine import Machine
from ..launch.task import Task
from ..report.result import Result, Timing
from ..timing.referee import referee
from ..timing.turns import Turns
from ..workloads.plan import Plan
from .job import Job
from .request import RecipeRequest

Checked = tuple[RecipeRequest, Result]

_MESH = ("world_size", "tp_size", "pp_size", "cp_size")
_SHARED = ("device", "dist_backend", "model", "precision", "batch_size")
_SIZES = ("sequence_length", "depth", "experts")
_NUMBERS_AGREE = ("pass", "not_compiled")


def _checks_to_time(
    checked: Mapping[str, Checked], names: Sequence[str], bound: str | None
) -> dict[str, Checked]:
    """Return the named checks, or raise if they cannot be timed against each other."""
    for name in [*names, bound]:
        if name is not None and name not in checked:
            raise unknown("check", name, checked)
    if not names or bound == names[0]:
        raise UsageError(
            "A timing needs a baseline, which is the first of its checks. The baseline cannot be "
            "the run with no communication that `bound` names."
        )
    chosen = {name: checked[name] for name in [*names, bound] if name is not None}
    baseline = chosen[names[0]][1]
    for name, (check, result) in chosen.items():
        if check.start or check.loop.restart_after or check.framework.xla:
            raise UsageError(f"{name} cannot be timed: it restarts, or has a launcher of its own.")
        if Note.CUDA_EMULATED in result.note_kinds:
            raise UsageError(f"{name} cannot be timed, because CUDA was emulated for it.")
        # The run with no communication was checked on one rank, because ranks that do not
        # communicate cannot agree. Its mesh may therefore differ from the baseline's.
        mesh = () if name == bound else _MESH
        for setting in (*mesh, *_SHARED, *_SIZES):
            if (own := getattr(result, setting)) != getattr(baseline, setting):
                raise UsageError(f"{name} has {setting}={own}, and {baseline.name} has not.")
    if baseline.verdict not in _NUMBERS_AGREE:
        raise CheckFailed(f"The baseline did not pass parity, so nothing is timed.\n{baseline!r}")
    return chosen


def _variant(result: Result) -> Variant:
    return Variant(
        result.name,
        result.verdict,
        max(result.compiled_graphs),
        label=result.label,
        recommended=result.recommended,
    )


def run_timing(
    name: str,
    checked: Mapping[str, Checked],
    names: Sequence[str],
    bound: str | None,
    cold: bool,
    asked: Settings,
    on_status: Callable[[str], None],
) -> Timing:
    chosen, machine = _checks_to_time(checked, names, bound), Machine.detect()
    agreeing = {n: pair for n, pair in chosen.items() if pair[1].verdict in _NUMBERS_AGREE}
    first, baseline = chosen[names[0]]
    settings = replace(first.settings, link_mbit=asked.link_mbit, rounds=asked.rounds)
    machine.require_ranks(len(agreeing) * settings.world_size, f"Timing {len(agreeing)} variants")
    compiled = (result.backend for _, result in agreeing.values() if result.verdict == "pass")
    timing = Timing(
        name=name,
        recipe=first.recipe,
        backend=", ".join(dict.fromkeys(compiled)) or baseline.backend,
        hardware=baseline.hardware,
        versions=baseline.versions,
        bound=bound if bound in agreeing else None,
        variants=[_variant(result) for _, result in agreeing.values()],
        left_out={
            n: f"{r.verdict}. {r.reason}" for n, (_, r) in chosen.items() if n not in agreeing
        },
        **{setting: getattr(baseline, setting) for setting in ("world_size", *_SHARED)},
    )
    with Launcher(use_gpus=settings.device == "cuda") as launcher:
        tasks = [_task(check, settings, launcher.scratch) for check, _ in agreeing.values()]
        threads = max(1, machine.cores // settings.world_size)
        outcome = launcher.run(
            partial(referee, timing, tasks, launcher.scratch, settings, threads, cold),
            1,
            timeout=settings.timeout * (2 * len(tasks) + settings.rounds),
            on_status=on_status,
        )
    if outcome.failures:
        raise CheckFailed(f"The timing {name} stopped. {outcome.failures[0].summary}")
    timing = outcome.values[0]
    if settings.device == "cuda" and settings.link_mbit != Settings().link_mbit:
        timing.notes.append(f"link_mbit={settings.link_mbit} has no effect on GPUs.")
    return timing


class _TimedJob(Job):
    """A job that records nothing, and gives out batches only when it is its variant's turn."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        super().__init__(plan, plan.stages[0], own_rank(), plan.claim_device(), None)
        steps = [plan.micro_batches(n, self._data_rank, self.device) for n in self._stage.steps]
        self._turns = Turns(folder, self.rank, self.device, steps)
        seed_all(plan.settings.seed, "rank", self._data_rank)

    def model(self, device: torch.device | str | None = None) -> nn.Module:
        model = super().model(device)
        self._turns.gradient_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        return model

    def batches(self) -> Iterator[tuple[Any, Any]]:
        return self._turns.batches()


def _take_turns(train: Callable[[Job], object], plan: Plan, folder: Path) -> None:
    torch_private.configure_compiler(optimize_ddp=plan.settings.optimize_ddp, fallback_random=False)
    train(_TimedJob(plan, folder))
    raise RuntimeError("A timed function must train for as long as job.batches() goes on.")


def _task(check: RecipeRequest, settings: Settings, scratch: Path) -> Task:
    assert callable(check.train)
    on_all = replace(check, settings=replace(check.settings, world_size=settings.world_size))
    return Task.of(partial(_take_turns, check.train, on_all.plan(scratch)))
