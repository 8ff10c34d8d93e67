"""Which notes a recipe's report needs."""

from collections.abc import Iterator

from ..core.formats.results import Note, Remark
from ..core.recording import Recording
from ..workloads.plan import Plan
from ..workloads.real import MODELS


def notes(plan: Plan, compiled_run: Recording, exposed: bool) -> Iterator[Remark]:
    settings, facts = plan.settings, compiled_run.ranks[0]
    if isinstance(settings.model, str) and settings.model in MODELS and settings.device == "cpu":
        real, millions = MODELS[settings.model], plan.model_size / 1e6
        yield Remark(Note.REDUCED_DEPTH, model=settings.model, real=real, millions=millions)
    for stage in plan.stages[1:]:
        yield Remark(
            Note.RESTART,
            step=stage.steps.start - 1,
            size=stage.world_size,
            killed=bool(plan.script),
        )
    if plan.emulates_cuda:
        yield Remark(Note.CUDA_EMULATED)
    if plan.loop.param_dtype:
        yield Remark(Note.BF16_PARAMETERS)
    if settings.mode != "default" and settings.backend != "inductor":
        yield Remark(Note.MODE_UNUSED, mode=settings.mode, backend=settings.backend)
    if facts.dist_backend and settings.dist_backend not in facts.dist_backend:
        yield Remark(Note.DIST_BACKEND_UNUSED, made=facts.dist_backend)
    if exposed:
        yield Remark(Note.EXPOSED_STORE)
    if plan.xla_devices:
        yield Remark(Note.XLA, devices=plan.xla_devices)
    if settings.optimize_ddp is not True and facts.nesting and not facts.uses_ddp:
        yield Remark(Note.OPTIMIZE_DDP_UNUSED, value=settings.optimize_ddp)
