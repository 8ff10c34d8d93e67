"""What a notebook asks to have checked."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..core.formats.results import Verdict
from ..core.frameworks import Framework
from ..core.settings import Settings
from ..launch.frameworks.hosted import Launch
from ..launch.machine import versions
from ..report.result import Result, new_result
from ..workloads import Workload
from ..workloads.plan import Loop, ModelInterface, Plan
from .job import Job


@dataclass(frozen=True)
class RecipeRequest:
    name: str
    recipe: str
    recommended: bool
    train: Callable[[Job], object] | Path
    settings: Settings
    workload: Workload
    loop: Loop
    start: Callable[[Launch], object] | None = None
    framework: Framework = field(default_factory=Framework)
    label: str = ""
    interface: ModelInterface = field(default_factory=ModelInterface)
    may_emulate_cuda: bool = False  # CUDA is emulated if the ranks run on the CPU.

    def result(self, verdict: Verdict, reason: str, hardware: str) -> Result:
        """Return a result that describes the request, and has no measurements yet."""
        settings = self.settings
        return new_result(
            replace(settings, batch_size=settings.batch_size or self.workload.batch_size),
            name=self.name,
            label=self.label,
            recipe=self.recipe,
            recommended=self.recommended,
            verdict=verdict,
            reason=reason,
            device="xla" if self.framework.xla else settings.device,
            model=settings.model if isinstance(settings.model, str) else self.workload.name,
            hardware=hardware,
            versions=versions(self.framework.packages),
        )

    def plan(self, scratch: Path) -> Plan:
        script = self.train if isinstance(self.train, Path) else None
        plan = Plan(
            self.settings, self.workload, scratch, self.loop, script, interface=self.interface
        )
        plan = replace(plan, emulates_cuda=self.may_emulate_cuda and self.settings.device == "cpu")
        if not self.framework.xla:
            return plan
        devices = self.settings.world_size  # Under SPMD, one process takes the global batch.
        settings = replace(self.settings, world_size=1, batch_size=devices * plan.batch_size)
        return replace(plan, settings=settings, xla_devices=devices)
